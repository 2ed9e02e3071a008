# clang with wasi-libc. WASI_SYSROOT says where that is, if clang does not know.
set(CMAKE_SYSTEM_NAME Generic)
set(CMAKE_SYSTEM_PROCESSOR wasm32)
set(CMAKE_C_COMPILER $ENV{WASM_CC})
set(CMAKE_C_COMPILER_TARGET wasm32-wasi)
if(NOT "$ENV{WASI_SYSROOT}" STREQUAL "")
  set(CMAKE_SYSROOT $ENV{WASI_SYSROOT})
endif()
