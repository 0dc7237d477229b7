// Usage: load LIBRARY [FUNCTION]
// Loads a library. FUNCTION is a call that makes the loader of EGL, Vulkan or OpenCL seek drivers.
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

int main(int argc, char **argv) {
  void *library = dlopen(argv[1], RTLD_NOW);
  if (!library) {
    fprintf(stderr, "%s\n", dlerror());
    return 1;
  }
  if (argc < 3) return 0;
  void *function = dlsym(library, argv[2]);
  unsigned count = 0;
  if (strcmp(argv[2], "eglGetDisplay") == 0) {
    ((void *(*)(void *))function)(NULL);
  } else if (strcmp(argv[2], "vkEnumerateInstanceExtensionProperties") == 0) {
    ((int (*)(const char *, unsigned *, void *))function)(NULL, &count, NULL);
  } else {
    ((int (*)(unsigned, void *, unsigned *))function)(0, NULL, &count);
  }
  return 0;
}
