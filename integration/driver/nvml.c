// A stand-in for libnvidia-ml.so.1. It reads these files from its own directory:
//   gpus        one line for each GPU, in the order of their indexes: "MINOR UUID"
//   init-error  if present, the code that nvmlInit_v2 returns
//   dev/        the nodes, when it runs outside a task
// Like the real one, it needs nvidiactl and lists only the GPUs that it can open.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NO_PERMISSION = 4, DRIVER_NOT_LOADED = 9, GPU_LOST = 15 };
enum { STAND_IN_MAJOR = 121, MAX_GPUS = 64 };

struct gpu {
  unsigned minor;
  char uuid[96];
};

struct memory {
  unsigned version;
  unsigned long long total, reserved, free, used;
};

static struct gpu gpus[MAX_GPUS];
static unsigned count;
static char home[1024];

static FILE *open_own(const char *name, const char *mode) {
  char path[2048];
  snprintf(path, sizeof path, "%s/%s", home, name);
  return fopen(path, mode);
}

static int is_in_task(void) {
  struct stat node;
  return stat("/dev/nvidiactl", &node) == 0 && major(node.st_rdev) == STAND_IN_MAJOR;
}

// No driver has our major, so ENXIO is as far as an allowed open can get.
static int can_open(const char *name) {
  char path[2048];
  snprintf(path, sizeof path, "%s/dev/%s", is_in_task() ? "" : home, name);
  return open(path, O_RDWR) < 0 && errno == ENXIO;
}

int nvmlInit_v2(void) {
  Dl_info self;
  dladdr(&count, &self);
  snprintf(home, sizeof home, "%s", self.dli_fname);
  *strrchr(home, '/') = 0;

  FILE *file = open_own("was-loaded", "w");
  if (file) fclose(file);
  if ((file = open_own("init-error", "r"))) {
    int code;
    return fscanf(file, "%d", &code) == 1 ? code : DRIVER_NOT_LOADED;
  }
  if (!can_open("nvidiactl")) return NO_PERMISSION;
  if (!(file = open_own("gpus", "r"))) return DRIVER_NOT_LOADED;
  count = 0;
  while (count < MAX_GPUS && fscanf(file, "%u %95s", &gpus[count].minor, gpus[count].uuid) == 2) {
    char name[32];
    snprintf(name, sizeof name, "nvidia%u", gpus[count].minor);
    count += can_open(name);
  }
  fclose(file);
  return SUCCESS;
}

int nvmlShutdown(void) { return SUCCESS; }

int nvmlDeviceGetCount_v2(unsigned *result) {
  *result = count;
  return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct gpu **result) {
  if (index >= count) return INVALID_ARGUMENT;
  if (strcmp(gpus[index].uuid, "lost") == 0) return GPU_LOST;
  *result = &gpus[index];
  return SUCCESS;
}

int nvmlDeviceGetUUID(struct gpu *gpu, char *text, unsigned size) {
  snprintf(text, size, "%s", gpu->uuid);
  return SUCCESS;
}

int nvmlDeviceGetName(struct gpu *gpu, char *text, unsigned size) {
  (void)gpu;
  snprintf(text, size, "Stand-in GPU");
  return SUCCESS;
}

int nvmlDeviceGetMinorNumber(struct gpu *gpu, unsigned *result) {
  *result = gpu->minor;
  return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(struct gpu *gpu, struct memory *result) {
  (void)gpu;
  result->total = result->free = 16ULL << 30;
  return SUCCESS;
}
