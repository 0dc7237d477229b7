// The least that a fenced launch of /usr/bin/true takes: four cgroups, the namespaces, /dev and /proc.
// It stores nothing, reports nothing and has no init. Usage: floor LAUNCHES WORKERS
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/wait.h>
#include <unistd.h>

#define MUST(call) ((call) < 0 ? err(1, "%s", #call) : (void)0)
#define EACH(item, array) for (typeof(&*array) item = array; item < array + sizeof array / sizeof *array; item++)

static const char *CONTROLLERS[] = {"devices", "memory", "cpu", "pids"};
static const struct { const char *path; int major, minor; } NODES[] = {
    {"/dev/null", 1, 3},    {"/dev/zero", 1, 5}, {"/dev/full", 1, 7},      {"/dev/random", 1, 8},
    {"/dev/urandom", 1, 9}, {"/dev/tty", 5, 0},  {"/dev/nvidia0", 121, 0},
};
static int worker;

static const char *path_of(const char *controller, const char *file) {
  static char path[128];
  snprintf(path, sizeof path, "/sys/fs/cgroup/%s/floor-%d/%s", controller, worker, file);
  return path;
}

static void set(const char *controller, const char *file, const char *value) {
  int fd;
  MUST(fd = open(path_of(controller, file), O_WRONLY));
  MUST(write(fd, value, strlen(value)));
  close(fd);
}

static int contain(void *unused) {
  (void)unused;
  MUST(mount(NULL, "/", NULL, MS_REC | MS_SLAVE, NULL));
  MUST(mount("tmpfs", "/dev", "tmpfs", MS_NOSUID, "mode=755"));
  EACH(node, NODES) MUST(mknod(node->path, S_IFCHR | 0666, makedev(node->major, node->minor)));
  MUST(mount("proc", "/proc", "proc", MS_NOSUID, NULL));
  EACH(controller, CONTROLLERS) set(*controller, "tasks", "0");
  MUST(unshare(CLONE_NEWCGROUP));
  MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
  MUST(execl("/usr/bin/true", "true", NULL));
  return 1;
}

static void reap(void) {
  int status;
  MUST(wait(&status));
  if (status != 0) errx(1, "a child failed");
}

static void launch(void) {
  static _Alignas(16) char stack[1 << 16];
  EACH(controller, CONTROLLERS) MUST(mkdir(path_of(*controller, ""), 0755));
  set("devices", "devices.deny", "a");
  EACH(node, NODES) {
    char rule[32];
    snprintf(rule, sizeof rule, "c %d:%d rw", node->major, node->minor);
    set("devices", "devices.allow", rule);
  }
  set("memory", "memory.limit_in_bytes", "256M");
  int namespaces = CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWIPC;
  MUST(clone(contain, stack + sizeof stack, namespaces | CLONE_VM | CLONE_VFORK | SIGCHLD, NULL));
  reap();
  EACH(controller, CONTROLLERS) MUST(rmdir(path_of(*controller, "")));
}

static int work(int launches, int workers) {
  for (int n = worker; n < launches; n += workers) launch();
  return 0;
}

int main(int argc, char **argv) {
  if (argc != 3) errx(2, "usage: floor LAUNCHES WORKERS");
  int launches = atoi(argv[1]), workers = atoi(argv[2]);
  if (workers == 1) return work(launches, 1);
  for (worker = 0; worker < workers; worker++) {
    pid_t child;
    MUST(child = fork());
    if (child == 0) return work(launches, workers);
  }
  while (workers--) reap();
}
