# Sets identity_source to a file that defines build_identity: a hash of the compiler, and of the
# sources that a device's self-test, or an entry of the disk cache, depends on. The build runs this
# file as a script to write it.

get_filename_component(root ${CMAKE_CURRENT_LIST_DIR} DIRECTORY)
set(patterns ${root}/include/*.h ${root}/src/backend/* ${root}/src/checkpoint/*
             ${root}/src/device/* ${root}/src/image/* ${root}/src/models/* ${root}/src/program/*)

if(CMAKE_SCRIPT_MODE_FILE)
  file(GLOB_RECURSE inputs ${patterns})
  set(hashes ${COMPILER})
  foreach(input ${inputs})
    file(SHA256 ${input} hash)
    string(APPEND hashes ${hash})
  endforeach()
  string(SHA256 hash "${hashes}")
  string(SUBSTRING ${hash} 0 16 hash)
  file(WRITE ${OUTPUT} "const char build_identity[] = \"${hash}\";\n")
else()
  file(GLOB_RECURSE inputs CONFIGURE_DEPENDS ${patterns})
  set(identity_source ${CMAKE_BINARY_DIR}/build_identity.c)
  set(compiler ${CMAKE_C_COMPILER_ID}-${CMAKE_C_COMPILER_VERSION}-${CMAKE_SYSTEM_PROCESSOR})
  add_custom_command(OUTPUT ${identity_source}
                     COMMAND ${CMAKE_COMMAND} -DOUTPUT=${identity_source} -DCOMPILER=${compiler}
                             -P ${CMAKE_CURRENT_LIST_FILE}
                     DEPENDS ${inputs} ${CMAKE_CURRENT_LIST_FILE}
                     COMMENT "Naming the build" VERBATIM)
endif()
