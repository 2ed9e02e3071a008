cmake_minimum_required(VERSION 3.16)
project(ingle VERSION 0.1.0 LANGUAGES C)

option(INGLE_TESTS "Build the tests" OFF)
option(INGLE_BENCH "Build the programs of the benchmarks, as INGLE_TESTS also does" OFF)
option(INGLE_SIMDE "Also build tests in which the VNNI kernels are emulated on AVX2" OFF)
option(INGLE_WERROR "Treat warnings as errors" OFF)
set(INGLE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")
set(INGLE_DEBUG_INFO -g CACHE STRING "The compiler's flag for debugging information")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_FLAGS_RELEASE "-O2 ${INGLE_DEBUG_INFO}") # assertions stay on: none is in an inner loop
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

add_compile_definitions(_GNU_SOURCE _DARWIN_C_SOURCE _FILE_OFFSET_BITS=64)
# Results must not depend on where a compiler chooses to fuse a multiply and an add.
add_compile_options(-ffp-contract=off -fno-math-errno)
add_compile_options(-Wall -Wextra -Wshadow -Wvla -Wformat=2 -Wstrict-prototypes
                    -Wmissing-prototypes -Wno-missing-field-initializers)
if(INGLE_WERROR)
  add_compile_options(-Werror)
endif()
if(INGLE_SANITIZE)
  add_compile_options(-O1 -fsanitize=${INGLE_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${INGLE_SANITIZE})
endif()

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(ALL QUIET json-c libpcre2-8 libutf8proc libcurl libcrypto libedit libevent
                  libjpeg libpng libwebpdemux sndfile libmpg123 soxr sqlite3)
if(NOT ALL_FOUND)
  message(STATUS "A library is missing. In a checkout, scripts/setup build installs them all. On "
                 "Debian: apt install libjson-c-dev libpcre2-dev libutf8proc-dev "
                 "libcurl4-openssl-dev libssl-dev libedit-dev libevent-dev libjpeg-dev libpng-dev "
                 "libwebp-dev libsndfile1-dev libmpg123-dev libsoxr-dev libsqlite3-dev")
endif()
pkg_check_modules(TEXT REQUIRED IMPORTED_TARGET json-c libpcre2-8 libutf8proc)
pkg_check_modules(CURL REQUIRED IMPORTED_TARGET libcurl libcrypto)
pkg_check_modules(CODECS REQUIRED IMPORTED_TARGET libjpeg libpng libwebpdemux libwebp)
pkg_check_modules(SOUND REQUIRED sndfile libmpg123 soxr zlib)
pkg_check_modules(SQLITE REQUIRED IMPORTED_TARGET sqlite3)
pkg_check_modules(EDIT REQUIRED IMPORTED_TARGET libedit)
pkg_check_modules(EVENT REQUIRED IMPORTED_TARGET libevent>=2.1 libevent_pthreads)

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.c)
list(FILTER library_sources EXCLUDE REGEX "/src/(cli|server)/[^/]*$")
file(GLOB program_sources CONFIGURE_DEPENDS src/cli/*.c)
file(GLOB server_sources CONFIGURE_DEPENDS src/server/*.c)

if(INGLE_SANITIZE) # elsewhere, -O2 would cost more in compiling than it saves in the tests
  set(arithmetic ${library_sources})
  list(FILTER arithmetic INCLUDE REGEX "/src/(backend/(cpu|reference)|checkpoint|quantize)/")
  set_source_files_properties(${arithmetic} PROPERTIES COMPILE_FLAGS -O2)
endif()
if(INGLE_SANITIZE STREQUAL thread) # watching the kernels would take most of its time
  file(GLOB inner_loops src/backend/cpu/kernels/*.c)
  set_source_files_properties(${inner_loops} PROPERTIES COMPILE_FLAGS "-O2 -fno-sanitize=thread")
endif()

# FFmpeg is opened at run time, and only its headers are needed here.
pkg_check_modules(FFMPEG libavformat>=58.29 libavcodec libavutil)
file(GLOB audio_sources src/audio/*.c)
set_property(SOURCE ${audio_sources} PROPERTY INCLUDE_DIRECTORIES ${SOUND_INCLUDE_DIRS}
                                                                  ${FFMPEG_INCLUDE_DIRS})
if(FFMPEG_FOUND)
  set_property(SOURCE src/audio/ffmpeg.c
               PROPERTY COMPILE_DEFINITIONS FFMPEG_FOLDER="${FFMPEG_libavformat_LIBDIR}")
endif()

# Only these files may use more than the base instruction set; one is chosen at run time.
# They keep line numbers alone: tracking variables through their unrolled loops is slow.
function(kernels_need name)
  set_source_files_properties(src/backend/cpu/kernels/${name}.c
                              PROPERTIES COMPILE_OPTIONS "-g1;${ARGN}")
endfunction()
kernels_need(plain)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  kernels_need(avx2 ${avx2})
  kernels_need(avx_vnni ${avx2})
  kernels_need(avx512_vnni ${avx2} -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # GCC would hoist loads until it has to spill the sums.
  set(in_order $<$<C_COMPILER_ID:GNU>:-fno-schedule-insns>)
  kernels_need(neon_dotprod -march=armv8.2-a+dotprod ${in_order})
  kernels_need(neon_i8mm -march=armv8.2-a+dotprod+i8mm ${in_order})
endif()

include(cmake/embed.cmake)
include(cmake/cuda.cmake)
file(GLOB wgsl CONFIGURE_DEPENDS src/backend/webgpu/kernels/*.wgsl)
ingle_embed(${CMAKE_BINARY_DIR}/wgsl.c webgpu_kernels ${PROJECT_SOURCE_DIR}/src/backend/webgpu/kernels
            ${wgsl})
list(APPEND library_sources ${CMAKE_BINARY_DIR}/wgsl.c)
file(GLOB templates CONFIGURE_DEPENDS src/chat/templates/*.jinja)
ingle_embed(${CMAKE_BINARY_DIR}/chat_templates.c chat_templates
            ${PROJECT_SOURCE_DIR}/src/chat/templates ${templates})
list(APPEND library_sources ${CMAKE_BINARY_DIR}/chat_templates.c)
include(cmake/metal.cmake)
include(cmake/identity.cmake)
list(APPEND library_sources ${identity_source})

add_library(ingle_objects OBJECT ${library_sources} ${cuda_sources})
target_include_directories(ingle_objects PUBLIC include src)
target_link_libraries(ingle_objects PUBLIC PkgConfig::TEXT PkgConfig::CURL PkgConfig::CODECS
                                           ${SOUND_LINK_LIBRARIES} Threads::Threads m
                                           ${CMAKE_DL_LIBS})

# The program and the tests see all of the library; cmake/install.cmake seals a copy for users.
add_library(ingle_static STATIC)
add_library(ingle_shared SHARED)
target_link_libraries(ingle_static PUBLIC ingle_objects)
target_link_libraries(ingle_shared PUBLIC ingle_objects)
set_target_properties(ingle_shared PROPERTIES OUTPUT_NAME ingle)
if(NOT SKBUILD) # a wheel cannot hold links
  set_target_properties(ingle_shared PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 1)
endif()

# Part of the program, and a target of its own for the tests.
include(cmake/page.cmake)
add_library(ingle_server STATIC ${server_sources} ${page_sources})
target_link_libraries(ingle_server PUBLIC ingle_static PkgConfig::EVENT PkgConfig::SQLITE)

if(program_sources)
  file(GLOB completions CONFIGURE_DEPENDS packaging/completions/*)
  ingle_embed(${PROJECT_BINARY_DIR}/completion_scripts.c completion_scripts
              ${PROJECT_SOURCE_DIR}/packaging/completions ${completions})
  add_executable(ingle ${program_sources} ${PROJECT_BINARY_DIR}/completion_scripts.c)
  target_link_libraries(ingle PRIVATE ingle_server PkgConfig::EDIT)
endif()

# The example sees what any user does: the public header and the shared library.
add_executable(example_chat examples/chat.c)
target_include_directories(example_chat PRIVATE include)
target_link_libraries(example_chat PRIVATE ingle_shared)

if(SKBUILD)
  install(TARGETS ingle ingle_shared DESTINATION ingle/_native)
elseif(NOT CMAKE_CROSSCOMPILING AND NOT INGLE_SANITIZE)
  include(cmake/install.cmake)
endif()

if(INGLE_TESTS OR INGLE_BENCH)
  add_subdirectory(bench)
endif()
if(INGLE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
