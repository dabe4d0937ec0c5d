// What a new system's headers and archives refer to without being asked, and manylinux_2_28 lacks.
#include <stdarg.h>
#include <sys/syscall.h>

// No header declares these here, since a new one would send them back to the functions below.
long syscall(long number, ...);
long strtol(const char* text, char** end, int base);
unsigned long strtoul(const char* text, char** end, int base);
int __isoc99_vsscanf(const char* text, const char* format, va_list values);
int __isoc99_vfscanf(void* file, const char* format, va_list values);

// From glibc 2.32. Zero is always safe: it makes shared pointers count atomically.
char __libc_single_threaded = 0;

// From glibc 2.30.
int gettid(void) { return syscall(SYS_gettid); }

// From glibc 2.33. Both x86-64 and AArch64 give the kernel's own structure to the caller.
enum { current_folder = -100, without_following = 0x100 };
#define STATUS_FUNCTIONS(bits)                                                                          \
    int fstatat##bits(int folder, const char* path, void* status, int flags) {                          \
        return syscall(SYS_newfstatat, folder, path, status, flags);                                    \
    }                                                                                                   \
    int stat##bits(const char* path, void* status) { return fstatat(current_folder, path, status, 0); } \
    int lstat##bits(const char* path, void* status) {                                                   \
        return fstatat(current_folder, path, status, without_following);                                \
    }                                                                                                   \
    int fstat##bits(int file, void* status) { return syscall(SYS_fstat, file, status); }
STATUS_FUNCTIONS()
STATUS_FUNCTIONS(64)

// From glibc 2.36, for `std::random_device`.
unsigned arc4random(void) {
    unsigned value = 0;
    while (syscall(SYS_getrandom, &value, sizeof value, 0) != sizeof value) continue;
    return value;
}

// From glibc 2.38. They differ from the old ones only in reading the prefix `0b`.
long __isoc23_strtol(const char* text, char** end, int base) { return strtol(text, end, base); }
long long __isoc23_strtoll(const char* text, char** end, int base) { return strtol(text, end, base); }
unsigned long __isoc23_strtoul(const char* text, char** end, int base) { return strtoul(text, end, base); }
unsigned long long __isoc23_strtoull(const char* text, char** end, int base) { return strtoul(text, end, base); }

#define SCANNING_FUNCTION(name, Source)                           \
    int __isoc23_##name(Source source, const char* format, ...) { \
        va_list values;                                           \
        va_start(values, format);                                 \
        int count = __isoc99_v##name(source, format, values);     \
        va_end(values);                                           \
        return count;                                             \
    }
SCANNING_FUNCTION(sscanf, const char*)
SCANNING_FUNCTION(fscanf, void*)

// From gcc 13, <iostream> names this to demand a library that sets up its own streams. torch has set them up already.
void _ZSt21ios_base_library_initv(void) {}
