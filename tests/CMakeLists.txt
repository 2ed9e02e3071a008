pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

if(INGLE_SANITIZE) # what the sanitizers' tests never run is built only if it is asked for
  set(unused EXCLUDE_FROM_ALL)
endif()

# Each unit/test_*.c is a cmocka program.
file(GLOB unit_tests CONFIGURE_DEPENDS unit/test_*.c)
if(INGLE_SANITIZE STREQUAL thread)
  list(FILTER unit_tests INCLUDE REGEX "(thread_pool|engine|offload_host)[^/]*$")
endif()
foreach(source ${unit_tests})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE ingle_server PkgConfig::CMOCKA)
  add_test(NAME ${name} COMMAND ${name})
endforeach()

# So are these, but they need a GPU or a stand-in, and have make targets of their own.
file(GLOB gpu_tests CONFIGURE_DEPENDS gpu/test_*.c metal/test_*.c portable/test_*.c)
foreach(source ${gpu_tests})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${unused} ${source})
  target_include_directories(${name} PRIVATE unit gpu)
  target_link_libraries(${name} PRIVATE ingle_static PkgConfig::CMOCKA)
endforeach()

# A stand-in for NVIDIA's driver. Its functions leave out the parameters that they ignore.
add_library(fake_driver MODULE mocks/libcuda.c)
target_include_directories(fake_driver PRIVATE ../include ../src)
target_compile_options(fake_driver PRIVATE -Wno-missing-prototypes -Wno-unused-parameter)
set_target_properties(fake_driver PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1
                                             LIBRARY_OUTPUT_DIRECTORY fake-driver)

# The program again, with a stand-in for a GPU that has to pass the self-test.
add_executable(fake_gpu mocks/gpu.c $<TARGET_OBJECTS:ingle>)
target_link_libraries(fake_gpu PRIVATE ingle_server PkgConfig::EDIT)
# A user of the library with that stand-in, which has to find the program for itself.
add_executable(fake_gpu_user mocks/gpu.c ../examples/chat.c)
target_link_libraries(fake_gpu_user PRIVATE ingle_static)

# The program with a calendar that the tests set.
add_executable(fake_clock mocks/clock.c $<TARGET_OBJECTS:ingle>)
target_link_libraries(fake_clock PRIVATE ingle_server PkgConfig::EDIT)

# A stand-in for Apple's libraries, with an emulator of the GPU, under each of their names. Only
# `make test-metal` builds it.
if(CMAKE_SYSTEM_NAME STREQUAL Linux AND CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  file(GLOB emulator_sources CONFIGURE_DEPENDS metal/emulator/*.c)
  add_library(fake_metal SHARED EXCLUDE_FROM_ALL ${emulator_sources})
  target_compile_options(fake_metal PRIVATE -Wno-missing-prototypes -Wno-unused-parameter)
  target_link_libraries(fake_metal PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  set_target_properties(fake_metal PROPERTIES LIBRARY_OUTPUT_DIRECTORY fake-metal)
  foreach(name libobjc.A.dylib Foundation Metal)
    add_custom_command(TARGET fake_metal POST_BUILD
                       COMMAND ${CMAKE_COMMAND} -E create_symlink libfake_metal.so fake-metal/${name})
  endforeach()
endif()

# Each drivers/*.c lets the Python tests set one module against its oracle.
file(GLOB drivers CONFIGURE_DEPENDS drivers/*.c)
foreach(source ${drivers})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE ingle_static)
endforeach()

# Some of those programs again, in simde/. The emulated kernels are linked ahead of the library's.
if(INGLE_SIMDE)
  set(cpu ${PROJECT_SOURCE_DIR}/src/backend/cpu)
  set(vnni ${cpu}/kernels/avx_vnni.c ${cpu}/kernels/avx512_vnni.c)
  set(emulation ${avx2} -Wno-psabi -include ${CMAKE_CURRENT_SOURCE_DIR}/cross/simde.h)
  set_source_files_properties(${vnni} PROPERTIES COMPILE_OPTIONS "${emulation}")
  add_library(simde_kernels OBJECT ${cpu}/kernels.c ${vnni})
  target_compile_definitions(simde_kernels PRIVATE INGLE_SIMDE)
  target_link_libraries(simde_kernels PUBLIC ingle_static)
  set_target_properties(simde_kernels PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  foreach(name test_cpu_matmul test_cpu_attention test_cpu_encoding test_cpu_sample forward_driver)
    add_executable(simde_${name} $<TARGET_OBJECTS:${name}>)
    target_link_libraries(simde_${name} PRIVATE simde_kernels PkgConfig::CMOCKA)
    set_target_properties(simde_${name} PROPERTIES OUTPUT_NAME ${name} RUNTIME_OUTPUT_DIRECTORY simde)
  endforeach()
endif()

# Each fuzz/*.c is a libFuzzer target. Other builds only compile them, so that they do not rot.
file(GLOB fuzzers CONFIGURE_DEPENDS fuzz/*.c)
if(INGLE_SANITIZE MATCHES fuzzer) # of the program's files, a target takes those that it needs
  add_library(ingle_cli STATIC ${program_sources})
  target_link_libraries(ingle_cli PUBLIC ingle_server PkgConfig::EDIT)
endif()
foreach(source ${fuzzers})
  get_filename_component(name ${source} NAME_WE)
  if(INGLE_SANITIZE MATCHES fuzzer)
    add_executable(fuzz_${name} ${source})
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
    target_link_libraries(fuzz_${name} PRIVATE ingle_cli)
  else()
    add_library(fuzz_${name} OBJECT ${unused} ${source})
  endif()
  target_compile_options(fuzz_${name} PRIVATE -Wno-missing-prototypes)
  target_link_libraries(fuzz_${name} PRIVATE ingle_server)
endforeach()
