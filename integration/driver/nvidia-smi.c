// A stand-in for nvidia-smi: whatever its arguments, it prints what `--list-gpus` would.
#include <stdio.h>

int nvmlInit_v2(void);
int nvmlDeviceGetCount_v2(unsigned *count);
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **gpu);
int nvmlDeviceGetName(void *gpu, char *text, unsigned size);
int nvmlDeviceGetUUID(void *gpu, char *text, unsigned size);

int main(void) {
  unsigned count = 0;
  int code = nvmlInit_v2();
  if (code != 0) {
    printf("NVML cannot start: code %d\n", code);
    return code;
  }
  nvmlDeviceGetCount_v2(&count);
  for (unsigned index = 0; index < count; index++) {
    char name[96], uuid[96];
    void *gpu;
    if ((code = nvmlDeviceGetHandleByIndex_v2(index, &gpu)) != 0) return code;
    nvmlDeviceGetName(gpu, name, sizeof name);
    nvmlDeviceGetUUID(gpu, uuid, sizeof uuid);
    printf("GPU %u: %s (UUID: %s)\n", index, name, uuid);
  }
  return count > 0 ? 0 : 6;
}
