# The library as WebAssembly. scripts/web builds this, and puts the site together.
cmake_minimum_required(VERSION 3.16)
project(ingle_web LANGUAGES C)

option(INGLE_WERROR "Treat warnings as errors" OFF)
get_filename_component(root ${PROJECT_SOURCE_DIR}/../.. ABSOLUTE)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_EXECUTABLE_SUFFIX .wasm)
add_compile_definitions(_GNU_SOURCE)
# What Chrome, Firefox and Safari have all run since 2023, and no more.
add_compile_options(-O2 -mcpu=mvp -msimd128 -mbulk-memory -mnontrapping-fptoint -msign-ext
                    -ftls-model=local-exec -ffp-contract=off -fno-math-errno)
include(libraries.cmake)

add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers)
if(INGLE_WERROR)
  add_compile_options(-Werror)
endif()
# With the stack first, overflowing it is a trap and spoils no data.
add_link_options(-mexec-model=reactor -Wl,--stack-first,-z,stack-size=8388608,--strip-debug
                 -Wl,--max-memory=4294901760,--export-table)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${root}/src/*.c)
list(FILTER sources EXCLUDE REGEX "/src/(cli|server|quantize|hub|backend/(cuda|metal))/[^/]*$")
foreach(native base/system "api/(disk_cache|doctor|library|links)" "engine/disk/[a-z]*"
               "device/(child|guard|speed|trial|verdicts)"
               "audio/(containers|ffmpeg|mpeg|reader|sndfile|source)" speech/formats
               "image/(codec|image|jpeg|orientation|png|webp)" media/item
               backend/cpu/kernels/plain "backend/webgpu/(aborts|adapter|native|vulkan|wgpu)")
  list(FILTER sources EXCLUDE REGEX "/src/${native}\\.c$")
endforeach()
include(${root}/cmake/embed.cmake)
set(kernels ${root}/src/backend/webgpu/kernels)
file(GLOB wgsl CONFIGURE_DEPENDS ${kernels}/*.wgsl)
ingle_embed(${PROJECT_BINARY_DIR}/wgsl.c webgpu_kernels ${kernels} ${wgsl})
file(GLOB templates CONFIGURE_DEPENDS ${root}/src/chat/templates/*.jinja)
ingle_embed(${PROJECT_BINARY_DIR}/chat_templates.c chat_templates ${root}/src/chat/templates
            ${templates})
list(APPEND sources ${PROJECT_BINARY_DIR}/chat_templates.c)
add_library(library OBJECT ${sources} ${PROJECT_BINARY_DIR}/wgsl.c audio.c guard.c image.c
                           system.c)
target_include_directories(library PUBLIC include . ${root}/include ${root}/src)
target_link_libraries(library PUBLIC text)

add_executable(linked exports.c)
target_link_libraries(linked PRIVATE library text)
target_link_options(linked PRIVATE -Wl,--export=web_allocate,--export=web_call,--export=web_stack_room)

# Asyncify lets a call that waits for the GPU return to the browser, and be resumed later. It
# rewrites the functions that might be on the stack then, which the CPU's kernels never are.
find_program(WASM_OPT wasm-opt REQUIRED)
add_custom_command(
  OUTPUT ingle.wasm
  COMMAND ${WASM_OPT} $<TARGET_FILE:linked> -o ingle.wasm --asyncify -O1
          --pass-arg=asyncify-imports@gpu.wait
  DEPENDS linked
  VERBATIM)
add_custom_command(OUTPUT licences.txt COMMAND cat ${root}/LICENSE ${licences} > licences.txt)
add_custom_target(module ALL DEPENDS ingle.wasm licences.txt)

# The unit tests of the CPU's kernels, which tests/web runs in a browser.
add_custom_target(kernel_tests)
foreach(name attention matmul mixers sample)
  add_executable(test_cpu_${name} EXCLUDE_FROM_ALL ${root}/tests/unit/test_cpu_${name}.c)
  target_include_directories(test_cpu_${name} PRIVATE ${root}/tests/web/include)
  target_link_libraries(test_cpu_${name} PRIVATE library text)
  target_link_options(test_cpu_${name} PRIVATE -Wl,--export=run_tests)
  add_dependencies(kernel_tests test_cpu_${name})
endforeach()
