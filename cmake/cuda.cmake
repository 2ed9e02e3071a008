# Compiles the CUDA kernels, if there is a toolkit, and sets cuda_sources to a file that embeds them.
# Nothing is linked against the toolkit.

set(INGLE_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO if nvcc is found")
set(INGLE_CUDA_IMAGES "" CACHE PATH "Another build's folder of compiled kernels, to use as they are")

# nvcc's headers clash with the GNU extensions of glibc 2.42. The host's compiler only preprocesses,
# so one that is newer than nvcc knows may do; the trial below finds out.
set(flags -std=c++17 -O3 -U_GNU_SOURCE -allow-unsupported-compiler -Xfatbin=-compress-all
          -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src)
if(INGLE_WERROR)
  list(APPEND flags -Werror=all-warnings)
endif()

set(nvcc_release 0)
if(INGLE_CUDA AND CMAKE_SYSTEM_NAME STREQUAL Linux)
  find_program(INGLE_NVCC nvcc PATHS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin)
  if(INGLE_NVCC)
    execute_process(COMMAND ${INGLE_NVCC} --version OUTPUT_VARIABLE banner)
    if(banner MATCHES "release ([0-9.]+)")
      set(nvcc_release ${CMAKE_MATCH_1})
    endif()
  endif()
endif()

file(MAKE_DIRECTORY ${CMAKE_BINARY_DIR}/cuda)
set(kernels)
set(obstacle "")
if(nvcc_release VERSION_GREATER_EQUAL 12.4)
  set(trial ${CMAKE_BINARY_DIR}/cuda/trial)
  file(WRITE ${trial}.cu "#include \"backend/cuda/kernels/common.cuh\"\n")
  execute_process(COMMAND ${INGLE_NVCC} ${flags} -arch=sm_80 -cubin ${trial}.cu -o ${trial}.cubin
                  RESULT_VARIABLE failed OUTPUT_VARIABLE said ERROR_VARIABLE said)
  if(failed)
    string(SUBSTRING "${said}" 0 600 said)
    set(obstacle "${INGLE_NVCC} does not work with this system's compiler or headers:\n${said}")
  else()
    file(GLOB kernels CONFIGURE_DEPENDS src/backend/cuda/kernels/*.cu)
  endif()
endif()
if(NOT kernels)
  unset(INGLE_NVCC CACHE) # so that a better one is found
  if(INGLE_CUDA AND NOT INGLE_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "INGLE_CUDA needs Linux and nvcc 12.4 or later. ${obstacle}")
  elseif(obstacle)
    message(NOTICE "Building without the CUDA kernels, as ${obstacle}")
  endif()
endif()

# Later cards share Hopper's PTX, which their driver compiles if there is no image for them.
set(later_codes sm_90,compute_90)
if(nvcc_release VERSION_GREATER_EQUAL 12.8)
  string(APPEND later_codes ,sm_100,sm_120)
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
    set(hopper false)
    set(targets -gencode=arch=compute_80,code=sm_80 "-gencode=arch=compute_90,code=[${later_codes}]")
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

set(cuda_sources ${CMAKE_BINARY_DIR}/cuda_images.c ${images})
configure_file(src/backend/cuda/images.c.in ${CMAKE_BINARY_DIR}/cuda_images.c @ONLY)
set_source_files_properties(${CMAKE_BINARY_DIR}/cuda_images.c PROPERTIES OBJECT_DEPENDS "${images}")
