# json-c, PCRE2 and utf8proc, built from the sources that Debian 12 has. Makes the target `text`.

include(${root}/cmake/debian.cmake)

# Unpacks a source package into the build folder, and sets NAME to where it is.
function(fetch name folder path digest)
  debian_download(${path} ${digest})
  if(NOT EXISTS ${PROJECT_BINARY_DIR}/${folder})
    execute_process(COMMAND ${CMAKE_COMMAND} -E tar xf ${archive}
                    WORKING_DIRECTORY ${PROJECT_BINARY_DIR})
  endif()
  set(${name} ${PROJECT_BINARY_DIR}/${folder} PARENT_SCOPE)
endfunction()

fetch(json json-c-json-c-0.16-20220414 j/json-c/json-c_0.16.orig.tar.gz
      3ecaeedffd99a60b1262819f9e60d7d983844073abc74e495cb822b251904185)
fetch(pcre pcre2-10.42 p/pcre2/pcre2_10.42.orig.tar.gz
      c33b418e3b936ee3153de2c61cc638e7e4fe3156022a5c77d0711bcbb9d64f1f)
fetch(utf8 utf8proc-2.8.0 u/utf8proc/utf8proc_2.8.0.orig.tar.gz
      a0a60a79fe6f6d54e7d411facbfcc867a6e198608f2cd992490e46f04b1bcecc)

# Their own build scripts would probe a system that is already known.
foreach(feature FCNTL_H INTTYPES_H LIMITS_H STDARG_H STDINT_H STDLIB_H STRINGS_H STRING_H
                SYS_STAT_H SYS_TYPES_H UNISTD_H ARC4RANDOM DECL_INFINITY DECL_ISINF DECL_ISNAN
                DECL_NAN OPEN REALLOC SNPRINTF STRCASECMP STRDUP STRERROR STRNCASECMP STRTOLL
                STRTOULL VASPRINTF VPRINTF VSNPRINTF)
  set(HAVE_${feature} 1)
endforeach()
set(JSON_C_HAVE_INTTYPES_H 1)
set(STDC_HEADERS 1)
foreach(type INT LONG SIZE_T SSIZE_T)
  set(SIZEOF_${type} 4)
endforeach()
set(SIZEOF_INT64_T 8)
set(SIZEOF_LONG_LONG 8)
configure_file(${json}/cmake/config.h.in ${json}/config.h)
configure_file(${json}/cmake/json_config.h.in ${json}/json_config.h)
set(JSON_H_JSON_POINTER "#include \"json_pointer.h\"")
configure_file(${json}/json.h.cmakein ${json}/json.h @ONLY)
file(GLOB json_sources ${json}/*.c)
list(FILTER json_sources EXCLUDE REGEX "/(libjson|json_visit)\\.c$")

configure_file(${pcre}/src/config.h.generic ${pcre}/src/config.h COPYONLY)
configure_file(${pcre}/src/pcre2.h.generic ${pcre}/src/pcre2.h COPYONLY)
configure_file(${pcre}/src/pcre2_chartables.c.dist ${pcre}/src/pcre2_chartables.c COPYONLY)
file(GLOB pcre_sources ${pcre}/src/pcre2_*.c)
list(FILTER pcre_sources EXCLUDE REGEX
     "_(convert|dfa_match|dftables|fuzzsupport|jit_(match|misc|test)|printint|ucptables)\\.c$")
set_source_files_properties(${pcre_sources} PROPERTIES COMPILE_DEFINITIONS
    "HAVE_CONFIG_H;HAVE_MEMMOVE;PCRE2_CODE_UNIT_WIDTH=8;SUPPORT_PCRE2_8;SUPPORT_UNICODE")

add_library(text OBJECT ${json_sources} ${pcre_sources} ${utf8}/utf8proc.c)
target_compile_options(text PRIVATE -w)
target_compile_definitions(text PUBLIC PCRE2_STATIC UTF8PROC_STATIC)
target_include_directories(text SYSTEM INTERFACE ${json} ${pcre}/src ${utf8})
set(licences ${json}/COPYING ${pcre}/LICENCE ${utf8}/LICENSE.md)
