// Stands in for a library of the driver. When it is loaded, it prints the LABEL it was built with.
#include <stdio.h>

__attribute__((constructor)) static void announce(void) {
  puts(LABEL);
  fflush(stdout);
}

// As NVIDIA's compat libraries do, it says which branches of the driver it works with.
#ifdef BRANCHES
#define OWNER "NVIDIA Corporation"
#define JSON "{\"Format\": 1, \"CUDA Version\": \"12.8\", \"Driver\": [" BRANCHES "], \"Device\": [1, 2]}"
__attribute__((section(".note.cuda.fwd_compatibility"), aligned(4), used)) static const struct {
  unsigned owner_size, json_size, type;
  char owner[(sizeof OWNER + 3) / 4 * 4];
  char json[sizeof JSON];
} note = {sizeof OWNER, sizeof JSON, 1, OWNER, JSON};
#endif
