/* Maps, made of the module's own memory. That of a file is a copy of it. */
#pragma once

#include <sys/types.h>

enum { PROT_READ = 1, PROT_WRITE = 2 };
enum { MAP_PRIVATE = 1, MAP_ANON = 2, MAP_NORESERVE = 4 };
#define MAP_FAILED ((void *)-1)

void *mmap(void *address, size_t bytes, int protection, int flags, int file, off_t offset);
int munmap(void *address, size_t bytes);

/* WebAssembly cannot give memory back. */
#define madvise(address, bytes, advice) ((void)(address))
