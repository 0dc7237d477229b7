// A stand-in for libnvidia-ml.so.1, for what NVIDIA's own cannot show over kernel.c: MIG instances,
// links, errors by their code, and other drivers. It reads these files from its own directory:
//   gpus        one line for each GPU, in the order of their indexes: "MINOR UUID"
//   init-error  if present, the code that nvmlInit_v2 returns; with "hang", it never returns
//   version     if present, the driver's
//   dev/        the nodes, when it runs outside a task
// and these, each time it is asked, with N the GPU's minor:
//   N.error     the code that every call about the GPU returns, or "hang"
//   N.model     its name          N.mib       all its memory
//   N.use       "PERCENT MIB"; without it, utilization is not supported
//   N.pids      a line "PID MIB" for each compute process
//   N.recovery  the driver's verdict, field 230
//   N.place     "NVLINK-GROUP SWITCH NUMA-NODE"; a group of 0 has no NVLink
//   N.mig       a line "GPU-INSTANCE COMPUTE-INSTANCE PROFILE UUID" for each MIG instance
//   N.xids      a FIFO, of lines "XID GPU-INSTANCE [UUID]"; without it, events are not supported.
//               With a UUID, the event names that GPU.
// Like the real one, it needs nvidiactl and lists only the GPUs that it can open. It holds N.held
// locked from when it is first asked about a GPU, as the real one holds its node open.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6 };
enum { INSUFFICIENT_SIZE = 7, DRIVER_NOT_LOADED = 9, GPU_LOST = 15 };
enum { STAND_IN_MAJOR = 121, MAX_GPUS = 64, MAX_INSTANCES = 7 };

struct gpu {
  unsigned minor, gpu_instance, compute_instance;
  char uuid[96], profile[32];
  FILE *held;
};

struct memory {
  unsigned version;
  unsigned long long total, reserved, free, used;
};

struct process {
  unsigned pid;
  unsigned long long bytes;
  unsigned gpu_instance, compute_instance;
};

struct field {
  unsigned id, scope;
  long long time, latency;
  unsigned type, result;
  unsigned long long value;
};

struct event_set {
  struct gpu *gpu;
  FILE *xids;
};

struct event {
  struct gpu *gpu;
  unsigned long long type, xid;
  unsigned gpu_instance, compute_instance;
};

static struct gpu gpus[MAX_GPUS], instances[MAX_GPUS][MAX_INSTANCES];
static unsigned count;
static char home[1024], version[32] = "550.54.15";

static FILE *open_own(const char *name, const char *mode) {
  char path[2048];
  snprintf(path, sizeof path, "%s/%s", home, name);
  return fopen(path, mode);
}

static FILE *open_of(const struct gpu *gpu, const char *what, const char *mode) {
  char name[64];
  snprintf(name, sizeof name, "%u.%s", gpu->minor, what);
  return open_own(name, mode);
}

// Reads one of the GPU's files as fscanf would. 0 if there is none.
#define READ(gpu, what, ...)                         \
  ({                                                 \
    FILE *file = open_of(gpu, what, "r");            \
    int read = file ? fscanf(file, __VA_ARGS__) : 0; \
    if (file) fclose(file);                          \
    read > 0 ? read : 0;                             \
  })

// Hangs for as long as the file says so.
static int error_of(const struct gpu *gpu) {
  char word[16];
  while (READ(gpu, "error", "%15s", word)) {
    if (strcmp(word, "hang") != 0) return atoi(word);
    usleep(20000);
  }
  return SUCCESS;
}

#define CHECK(gpu)                \
  do {                            \
    int error = error_of(gpu);    \
    if (error) return error;      \
  } while (0)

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
    char word[16];
    if (fscanf(file, "%15s", word) != 1) return DRIVER_NOT_LOADED;
    while (strcmp(word, "hang") == 0) pause();
    return atoi(word);
  }
  if ((file = open_own("version", "r")) && (fscanf(file, "%31s", version) != 1 || fclose(file))) abort();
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

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
  snprintf(text, size, "%s", version);
  return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *result) {
  *result = count;
  return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct gpu **result) {
  if (index >= count) return INVALID_ARGUMENT;
  struct gpu *gpu = *result = &gpus[index];
  if (strcmp(gpu->uuid, "lost") == 0) return GPU_LOST;
  CHECK(gpu);
  if (!gpu->held && (gpu->held = open_of(gpu, "held", "a"))) flock(fileno(gpu->held), LOCK_SH);
  return SUCCESS;
}

int nvmlDeviceGetUUID(struct gpu *gpu, char *text, unsigned size) {
  snprintf(text, size, "%s", gpu->uuid);
  return SUCCESS;
}

int nvmlDeviceGetName(struct gpu *gpu, char *text, unsigned size) {
  char model[48] = "Stand-in GPU";
  READ(gpu, "model", "%47[^\n]", model);
  snprintf(text, size, "%s%s%s", model, *gpu->profile ? " MIG " : "", gpu->profile);
  return SUCCESS;
}

int nvmlDeviceGetMinorNumber(struct gpu *gpu, unsigned *result) {
  *result = gpu->minor;
  return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(struct gpu *gpu, struct memory *result) {
  unsigned long long total = 16 << 10, used = 0;
  CHECK(gpu);
  READ(gpu, "mib", "%llu", &total);
  READ(gpu, "use", "%*u %llu", &used);
  *result = (struct memory){.total = total << 20, .used = used << 20, .free = (total - used) << 20};
  return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(struct gpu *gpu, unsigned result[2]) {
  CHECK(gpu);
  return !*gpu->profile && READ(gpu, "use", "%u", &result[0]) ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetComputeRunningProcesses_v3(struct gpu *gpu, unsigned *size, char *result) {
  CHECK(gpu);
  unsigned room = *size;
  // Its entries end with one more field.
  size_t entry_bytes = sizeof(struct process) + (strcmp(version, "535.54.03") == 0 ? 8 : 0);
  struct process next = {.gpu_instance = -1, .compute_instance = -1};
  FILE *file = open_of(gpu, "pids", "r");
  for (*size = 0; file && fscanf(file, "%u %llu", &next.pid, &next.bytes) == 2; ++*size) {
    next.bytes <<= 20;
    if (*size < room) memcpy(memset(result + *size * entry_bytes, 0, entry_bytes), &next, sizeof next);
  }
  if (file) fclose(file);
  return *size > room ? INSUFFICIENT_SIZE : SUCCESS;
}

int nvmlDeviceGetFieldValues(struct gpu *gpu, int size, struct field *fields) {
  CHECK(gpu);
  for (struct field *field = fields; field < fields + size; field++) {
    field->type = 1;
    field->result = field->id == 230 && READ(gpu, "recovery", "%llu", &field->value) ? SUCCESS : NOT_SUPPORTED;
  }
  return SUCCESS;
}

static int read_places(struct gpu *a, struct gpu *b, unsigned of_a[3], unsigned of_b[3]) {
  return READ(a, "place", "%u %u %u", of_a, of_a + 1, of_a + 2) && READ(b, "place", "%u %u %u", of_b, of_b + 1, of_b + 2);
}

int nvmlDeviceGetP2PStatus(struct gpu *a, struct gpu *b, unsigned capability, unsigned *result) {
  unsigned of_a[3], of_b[3];
  if (capability != 2 || !read_places(a, b, of_a, of_b)) return NOT_SUPPORTED;
  *result = of_a[0] && of_a[0] == of_b[0] ? 0 : 5;
  return SUCCESS;
}

int nvmlDeviceGetTopologyCommonAncestor(struct gpu *a, struct gpu *b, unsigned *result) {
  unsigned of_a[3], of_b[3];
  if (!read_places(a, b, of_a, of_b)) return NOT_SUPPORTED;
  *result = of_a[1] == of_b[1] ? 10 : of_a[2] == of_b[2] ? 40 : 50;
  return SUCCESS;
}

int nvmlDeviceGetMigMode(struct gpu *gpu, unsigned *current, unsigned *pending) {
  unsigned first;
  *current = *pending = 1;
  return READ(gpu, "mig", "%u", &first) ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetMaxMigDeviceCount(struct gpu *gpu, unsigned *result) {
  (void)gpu;
  *result = MAX_INSTANCES;
  return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(struct gpu *gpu, unsigned index, struct gpu **result) {
  if (index >= MAX_INSTANCES) return INVALID_ARGUMENT;
  struct gpu *own = *result = &instances[gpu - gpus][index];
  FILE *file = open_of(gpu, "mig", "r");
  unsigned read = 0;
  while (file && read <= index &&
         fscanf(file, "%u %u %31s %95s", &own->gpu_instance, &own->compute_instance, own->profile, own->uuid) == 4)
    read++;
  if (file) fclose(file);
  own->minor = gpu->minor;
  return read > index ? SUCCESS : NOT_FOUND;
}

int nvmlDeviceGetGpuInstanceId(struct gpu *gpu, unsigned *result) {
  *result = gpu->gpu_instance;
  return SUCCESS;
}

int nvmlDeviceGetComputeInstanceId(struct gpu *gpu, unsigned *result) {
  *result = gpu->compute_instance;
  return SUCCESS;
}

int nvmlEventSetCreate(struct event_set **result) {
  *result = calloc(1, sizeof **result);
  return SUCCESS;
}

int nvmlEventSetFree(struct event_set *set) {
  free(set);
  return SUCCESS;
}

int nvmlDeviceRegisterEvents(struct gpu *gpu, unsigned long long types, struct event_set *set) {
  *set = (struct event_set){gpu, types == 8 ? open_of(gpu, "xids", "r+") : NULL};
  return set->xids ? SUCCESS : NOT_SUPPORTED;
}

int nvmlEventSetWait_v2(struct event_set *set, struct event *result, unsigned timeout_ms) {
  (void)timeout_ms;
  *result = (struct event){.gpu = set->gpu, .type = 8, .compute_instance = -1};
  static __thread struct gpu named;
  char line[160];
  if (!fgets(line, sizeof line, set->xids)) return GPU_LOST;
  if (sscanf(line, "%llu %u %95s", &result->xid, &result->gpu_instance, named.uuid) == 3) result->gpu = &named;
  return SUCCESS;
}
