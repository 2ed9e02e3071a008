# Compiles the CUDA kernels, if there is a toolkit, and sets cuda_sources to a file that embeds them.
# Nothing is linked against the toolkit.

set(INGLE_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO if nvcc is found")
set(INGLE_CUDA_IMAGES "" CACHE PATH "Another build's folder of compiled kernels, to use as they are")

set(kernels)
if(INGLE_CUDA AND CMAKE_SYSTEM_NAME STREQUAL Linux)
  find_program(INGLE_NVCC nvcc PATHS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin)
  if(INGLE_NVCC)
    execute_process(COMMAND ${INGLE_NVCC} --version OUTPUT_VARIABLE banner)
    string(REGEX MATCH "release ([0-9.]+)" release "${banner}")
    if(CMAKE_MATCH_1 VERSION_GREATER_EQUAL 12.4)
      file(GLOB kernels CONFIGURE_DEPENDS src/backend/cuda/kernels/*.cu)
    else()
      unset(INGLE_NVCC CACHE) # so that a newer one is found
    endif()
  endif()
endif()
if(NOT kernels AND INGLE_CUDA AND NOT INGLE_CUDA STREQUAL AUTO)
  message(FATAL_ERROR "INGLE_CUDA needs Linux and nvcc 12.4 or later")
endif()

set(flags -std=c++17 -O3 -Xfatbin=-compress-all -I${PROJECT_SOURCE_DIR}/include
          -I${PROJECT_SOURCE_DIR}/src)
if(INGLE_WERROR)
  list(APPEND flags -Werror=all-warnings)
endif()

set(embedded "")
set(table "")
set(images)
foreach(source ${kernels})
  get_filename_component(name ${source} NAME_WE)
  set(image ${CMAKE_BINARY_DIR}/cuda/${name}.fatbin)
  if(name MATCHES "_hopper$")
    set(hopper true)
    set(targets -gencode=arch=compute_90a,code=sm_90a)
  else()
    # The driver compiles the PTX for cards that are newer than these.
    set(hopper false)
    set(targets -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_90,code=sm_90
                -gencode=arch=compute_90,code=compute_90)
  endif()
  if(INGLE_CUDA_IMAGES)
    set(image ${INGLE_CUDA_IMAGES}/${name}.fatbin)
  else()
    add_custom_command(OUTPUT ${image}
                       COMMAND ${INGLE_NVCC} ${flags} ${targets} -fatbin ${source} -o ${image}
                               -MD -MF ${image}.d -MT cuda/${name}.fatbin
                       DEPENDS ${source}
                       DEPFILE ${image}.d
                       COMMENT "Building CUDA kernels ${name}" VERBATIM)
  endif()
  list(APPEND images ${image})
  string(APPEND embedded "EMBED(${name}_image, \"${image}\");\n")
  string(APPEND table "{${name}_image, ${hopper}}, ")
endforeach()

file(MAKE_DIRECTORY ${CMAKE_BINARY_DIR}/cuda)
set(cuda_sources ${CMAKE_BINARY_DIR}/cuda_images.c ${images})
configure_file(src/backend/cuda/images.c.in ${CMAKE_BINARY_DIR}/cuda_images.c @ONLY)
set_source_files_properties(${CMAKE_BINARY_DIR}/cuda_images.c PROPERTIES OBJECT_DEPENDS "${images}")
