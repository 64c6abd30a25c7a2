// Runs one ad_replay call that emulated_neon.py wrote to standard input, and writes the memory back to standard output.
// The input is a count, then for each region its old address, size, whether it holds pointers, and its bytes.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include "program.h"

typedef struct {
  uint64_t address, size, has_pointers;
  char *data;
} Region;

int main(void) {
  uint64_t count;
  if (fread(&count, 8, 1, stdin) != 1) return 1;
  Region *regions = calloc(count, sizeof(Region)), *end = regions + count;
  for (Region *r = regions; r < end; r++)
    if (fread(r, 8, 3, stdin) != 3 || fread(r->data = malloc(r->size), 1, r->size, stdin) != r->size) return 1;
  for (Region *r = regions; r < end; r++)
    for (uint64_t *word = (uint64_t *)r->data; r->has_pointers && (char *)word < r->data + r->size; word++)
      for (Region *target = regions; target < end; target++)
        if (*word - target->address < target->size) {
          *word = (uint64_t)(target->data + (*word - target->address));
          break;
        }
  ad_replay((Instruction *)regions[0].data, regions[0].size / sizeof(Instruction), (Batch *)regions[1].data,
            (Workspace *)regions[2].data, NULL);
  for (Region *r = regions + 3; r < end; r++) fwrite(r->data, 1, r->size, stdout);
  return 0;
}
