// A stand-in for NVIDIA's kernel driver, over which NVIDIA's own NVML and nvidia-smi run. It is
// loaded through LD_PRELOAD, and shows four H100s.
//
// The real open() of a node comes first, so the real cgroup decides. A node that is allowed is
// replaced by a file on which this library answers the ioctls. Their numbers and layouts
// are those of NVIDIA/open-gpu-kernel-modules.
//
// It reads these from its own directory, each time it is asked, with N a GPU's minor:
//   proc/, sys/    what the driver would show there
//   version        the module's; a library of any other is refused
//   N.open         "hang", "fail" or "slow": what opening the GPU does
//   N.allocate     "hang": the GPU opens, and making an object on it never returns
//   N.lost         any word: the GPU has fallen off the bus
//   N.use          "PERCENT MIB"
//   N.pids         a line "PID MIB" for each compute process
//   N.graphics     the same for graphics processes
//   N.mig          any word: MIG mode is on, with no instances
//   N.remap        any word: a row remapping has failed
//   N.fabric       "STATE STATUS" of its registration with the fabric manager
//   N.xids         a FIFO, of one byte for each XID
// Whoever has a GPU open holds a shared lock on N.held.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { GPUS = 4, CONTROL_MINOR = 255, TOTAL_MIB = 81559, WAKE_SECONDS = 8, PATH = 1024 };
enum { GPU_IS_LOST = 0x0f, NOT_SUPPORTED = 0x56 };
enum { DEVICE = 0x80, SHARED_DATA = 0xde, EVENT = 0x79, GRAPHICS = 0xcb97, COMPUTE = 0xcbc0 };

// By the GPU's place on the bus.
static const unsigned MINORS[GPUS] = {2, 0, 3, 1};
#define ID(gpu) (((gpu) + 1) << 8)
#define GPU(id) ((((id) >> 8) - 1) % GPUS)

static char home[PATH / 2];
static struct { uint32_t handle, gpu; } objects[1024];
static uint32_t object_count, attached;
// By descriptor: the event object that it delivers.
static uint32_t events[1024];

__attribute__((constructor)) static void find_home(void) {
  Dl_info self;
  dladdr(home, &self);
  snprintf(home, sizeof home, "%s", self.dli_fname);
  *strrchr(home, '/') = 0;
}

static int begins(const char *text, const char *prefix) { return !strncmp(text, prefix, strlen(prefix)); }

static int open_own(unsigned minor, const char *what, int flags) {
  char path[PATH];
  snprintf(path, sizeof path, "%s/%u.%s", home, minor, what);
  return syscall(SYS_openat, AT_FDCWD, path, flags | O_CLOEXEC);
}

static FILE *file_of(unsigned minor, const char *what) {
  int fd = open_own(minor, what, O_RDONLY);
  return fd < 0 ? NULL : fdopen(fd, "r");
}

// Reads one of the GPU's files as fscanf would. False if there is none.
#define READ(minor, what, ...)                       \
  ({                                                 \
    FILE *file = file_of(minor, what);               \
    int read = file ? fscanf(file, __VA_ARGS__) : 0; \
    if (file) fclose(file);                          \
    read > 0;                                        \
  })

static int says(unsigned minor, const char *what, const char *expected) {
  char word[16];
  return READ(minor, what, "%15s", word) && (!expected || !strcmp(word, expected));
}

static void hang_if_told(unsigned minor, const char *what) {
  while (says(minor, what, "hang")) usleep(20000);
}

static const char *redirect(const char *path, char moved[PATH]) {
  if (!(begins(path, "/proc/driver/nvidia") || begins(path, "/sys/module/nvidia") ||
        !strcmp(path, "/proc/modules") || !strcmp(path, "/proc/devices")))
    return path;
  snprintf(moved, PATH, "%s%s", home, path);
  return moved;
}

// A GPU sleeps while nobody has it open, and the driver wakes one at a time.
static int open_gpu(unsigned minor) {
  hang_if_told(minor, "open");
  if (says(minor, "open", "fail")) return errno = EIO, -1;
  int held = open_own(minor, "held", O_RDONLY);
  if (says(minor, "open", "slow") && flock(held, LOCK_EX | LOCK_NB) == 0) {
    int turn = open_own(CONTROL_MINOR, "held", O_RDONLY);
    flock(turn, LOCK_EX);
    sleep(WAKE_SECONDS);
    close(turn);
  }
  flock(held, LOCK_SH);
  return held;
}

int open(const char *path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  char moved[PATH];
  int fd = syscall(SYS_openat, AT_FDCWD, redirect(path, moved), flags, va_arg(rest, int));
  va_end(rest);
  if (!begins(path, "/dev/nvidia") || (fd < 0 && errno != ENXIO && errno != ENODEV)) return fd;
  // The host has a driver of its own, which is not to be asked.
  if (fd >= 0) close(fd);
  unsigned minor;
  return sscanf(path, "/dev/nvidia%u", &minor) == 1 ? open_gpu(minor) : open_own(CONTROL_MINOR, "held", O_RDONLY);
}
int open64(const char *, int, ...) __attribute__((alias("open")));

FILE *fopen(const char *path, const char *mode) {
  char moved[PATH];
  FILE *(*real)(const char *, const char *) = dlsym(RTLD_NEXT, "fopen");
  return real(redirect(path, moved), mode);
}
FILE *fopen64(const char *path, const char *mode) { return fopen(path, mode); }

int access(const char *path, int mode) {
  char moved[PATH];
  return syscall(SYS_faccessat, AT_FDCWD, redirect(path, moved), mode);
}

static int is_node(int fd) {
  char link[64], target[PATH] = "";
  snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
  const char *suffix = readlink(link, target, sizeof target - 1) > 0 ? strrchr(target, '.') : NULL;
  return suffix && (!strcmp(suffix, ".held") || !strcmp(suffix, ".xids"));
}

static const char *version(void) {
  static char text[64];
  char path[PATH];
  snprintf(path, sizeof path, "%s/version", home);
  FILE *file = fopen(path, "r");
  if (!file || fscanf(file, "%63s", text) != 1) abort();
  fclose(file);
  return text;
}

static unsigned gpu_of(uint32_t handle) {
  for (int i = object_count - 1; i >= 0; i--)
    if (objects[i].handle == handle) return objects[i].gpu;
  return 0;
}

// Gives the length.
static int write_uuid(void *out, unsigned gpu, int is_binary) {
  if (!is_binary) return sprintf(out, "GPU-%08x-0000-0000-0000-000000000000", 0x11111111 * (0xa + gpu)) + 1;
  memset(out, 0, 16);
  memset(out, 0x11 * (0xa + gpu), 4);
  return 16;
}

// Adds the pids in one of the GPU's lists to `pids`, and gives their number.
static unsigned list_pids(unsigned minor, const char *list, uint32_t *pids) {
  unsigned count = 0;
  FILE *file = file_of(minor, list);
  while (file && fscanf(file, "%u %*u", &pids[count]) == 1) count++;
  if (file) fclose(file);
  return count;
}

static uint64_t bytes_of(unsigned minor, const char *list, unsigned wanted) {
  unsigned pid, mib, found = 0;
  FILE *file = file_of(minor, list);
  while (file && fscanf(file, "%u %u", &pid, &mib) == 2)
    if (pid == wanted) found = mib;
  if (file) fclose(file);
  return (uint64_t)found << 20;
}

struct control { uint32_t client, object, command, flags; uint32_t *words; uint32_t size, status; };

// A command that is not listed in these two succeeds, and leaves its words as they are.
static void control_driver(struct control *call) {
  uint32_t *w = call->words, count = 0;
  switch (call->command) {
    case 0x214:  // probed ids
    case 0x201:  // attached ids
      memset(w, 255, call->size);
      for (int i = 0; i < GPUS; i++)
        if (call->command == 0x214 || attached >> i & 1) w[count++] = ID(i);
      break;
    case 0x215:  // attach
      for (int i = 0; i < 32 && w[i] != ~0u; i++) attached |= 1 << GPU(w[i]);
      break;
    case 0x202: /* id info */ w[2] = w[8] = GPU(w[0]), w[3] = 0, w[7] = w[0], w[9] = -1; break;
    case 0x205: /* id info, v2 */ w[2] = w[6] = GPU(w[0]), w[3] = 0, w[5] = w[0], w[7] = -1; break;
    case 0x21b: /* PCI info */ w[1] = 0, w[2] = GPU(w[0]) + 1; break;
    case 0x275: /* UUID */ w[66] = write_uuid(w + 2, GPU(w[0]), w[1] & 2); break;
    case 0x13e: /* build version, v2 */ strcpy((char *)w, version()); break;
    case 0x101: {  // build version
      char **texts = (char **)(w + 2);
      w[0] = 64;
      if (texts[0]) strcpy(texts[0], version()), strcpy(texts[1], "rel"), strcpy(texts[2], "t");
    }
  }
}

static void control_gpu(struct control *call) {
  unsigned gpu = gpu_of(call->object), minor = MINORS[gpu], percent = 0, used_mib = 0;
  uint32_t *w = call->words;
  if (says(minor, "lost", NULL)) call->status = GPU_IS_LOST;
  (void)READ(minor, "use", "%u %u", &percent, &used_mib);
  switch (call->command) {
    case 0x800288: /* persistence: 1 is off */ w[0] = says(minor, "open", "slow"); break;
    case 0x800292: /* classes */ w[0] = 2, w[1] = GRAPHICS, w[2] = COMPUTE; break;
    case 0x2080014a: /* UUID */ w[2] = write_uuid(w + 3, gpu, w[1] & 2); break;
    case 0x20800110: /* name */ strcpy((char *)(w + 1), "NVIDIA H100 80GB HBM3"); break;
    case 0x20801701: /* architecture */ w[0] = 0x180; break;
    case 0x20801344: /* remapped rows */ w[1] = says(minor, "remap", NULL) << 1; break;
    case 0x208001a3: /* fabric */ (void)READ(minor, "fabric", "%u %u", w, w + 1); break;
    case 0x20800102:  // facts by index, of which 0x2a is MIG mode: 1 on, 2 off
      for (uint32_t *fact = w + 1; fact < w + 1 + 2 * w[0]; fact += 2)
        if (fact[0] == 0x2a) fact[1] = says(minor, "mig", NULL) ? 1 : 2;
      break;
    case 0x20801303:  // memory by index, in KiB: 0x16 is what is free, 8 and 9 are all
      for (uint32_t *fact = w + 1; fact < w + 1 + 2 * w[0]; fact += 2)
        if (fact[0] == 0x16) fact[1] = (TOTAL_MIB - used_mib) << 10;
        else if (fact[0] == 8 || fact[0] == 9) fact[1] = TOTAL_MIB << 10;
      break;
    case 0x2080018d:  // the pids that use a class
      w[2] = w[1] == COMPUTE ? list_pids(minor, "pids", w + 3) : w[1] == GRAPHICS ? list_pids(minor, "graphics", w + 3) : 0;
      break;
    case 0x2080018e:  // their memory, in a table of 200 entries
      for (unsigned i = 0; i < w[0]; i++) {
        uint32_t *entry = w + 2 + i * ((call->size - 8) / 200 / 4);
        *(uint64_t *)(entry + 4) = bytes_of(minor, "pids", entry[0]) ?: bytes_of(minor, "graphics", entry[0]);
      }
      break;
    // These two are not published. NVML reports utilization if they are answered so.
    case 0x20809009: w[0] = w[1] = ~0u; break;
    case 0x2080a097: w[2] = percent; break;
  }
}

static void allocate(uint32_t *w, unsigned size) {
  uint32_t parent = w[1], class = w[3], *parameters = *(uint32_t **)(w + 4);
  if (!w[2]) w[2] = 0xc1d00001;
  unsigned gpu = class == DEVICE && parameters ? parameters[0] : gpu_of(parent);
  if (class == DEVICE) hang_if_told(MINORS[gpu], "allocate");
  unsigned slot = __atomic_fetch_add(&object_count, 1, __ATOMIC_SEQ_CST);
  if (slot >= sizeof objects / sizeof *objects) abort();
  objects[slot].gpu = gpu;
  objects[slot].handle = w[2];
  if (class == EVENT && parameters) {
    // NVML polls this descriptor, so it becomes the FIFO.
    int fd = parameters[4], xids = open_own(MINORS[gpu], "xids", O_RDWR | O_NONBLOCK);
    dup3(xids, fd, O_CLOEXEC);
    close(xids);
    events[fd] = w[2];
  }
  // Without shared data, NVML asks for each figure.
  w[size == 32 ? 7 : 10] = class == SHARED_DATA ? NOT_SUPPORTED : 0;
}

static void take_event(int fd, uint32_t *w) {
  struct { uint32_t object, notifier, xid; uint16_t instance; } *event = *(void **)w;
  uint8_t xid;
  w[2] = 0;
  w[3] = read(fd, &xid, 1) == 1 ? 0 : NOT_SUPPORTED;
  *event = (typeof(*event)){events[fd], 0x25, xid, 0xffff};
}

static void list_cards(void *out, unsigned size) {
  struct card {
    uint8_t is_valid;
    struct { uint32_t domain; uint8_t bus, slot, function; uint16_t vendor, device; } pci;
    uint32_t id;
    uint16_t interrupt;
    uint64_t addresses[4];
    uint32_t minor;
    uint8_t name[10];
  } *cards = memset(out, 0, size);
  for (int i = 0; i < GPUS; i++)
    cards[i] = (struct card){1, {0, i + 1, 0, 0, 0x10de, 0x2330}, ID(i), .minor = MINORS[i]};
}

int ioctl(int fd, unsigned long request, ...) {
  va_list rest;
  va_start(rest, request);
  void *argument = va_arg(rest, void *);
  va_end(rest);
  if (!is_node(fd)) return syscall(SYS_ioctl, fd, request, argument);
  uint32_t *w = argument, size = request >> 16 & 0x3fff;
  struct control *call = argument;
  switch (request & 255) {
    case 210:  // check version
      w[1] = !strcmp((char *)(w + 2), version());
      if (!w[1]) return strcpy((char *)(w + 2), version()), errno = EINVAL, -1;
      break;
    case 200: list_cards(argument, size); break;
    case 209: /* why an open failed */ w[2] = 0x22; break;
    case 0x29: /* free */ w[3] = 0; break;
    case 0x2b: allocate(w, size); break;
    case 0x52: take_event(fd, w); break;
    case 0x2a:
      call->status = 0;
      (call->command >> 16 ? control_gpu : control_driver)(call);
  }
  return 0;
}
