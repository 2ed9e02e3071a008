# ingle_embed(OUTPUT_C SYMBOL BASE_DIR FILES...) writes a C file that defines SYMBOL, a table of
# those files as src/base/embedded.h describes it. Each is named by its path below BASE_DIR.

if(NOT CMAKE_SCRIPT_MODE_FILE)
  set(ingle_embed_script ${CMAKE_CURRENT_LIST_FILE})
  function(ingle_embed output symbol base)
    add_custom_command(OUTPUT ${output}
                       COMMAND ${CMAKE_COMMAND} -Doutput=${output} -Dsymbol=${symbol}
                               -Dbase=${base} "-Dfiles=${ARGN}" -P ${ingle_embed_script}
                       DEPENDS ${ARGN} ${ingle_embed_script}
                       COMMENT "Embedding ${symbol}" VERBATIM)
  endfunction()
  return()
endif()

set(text "#include \"base/embedded.h\"\n\nconst embedded_file ${symbol}[] = {\n")
foreach(path ${files})
  file(RELATIVE_PATH name ${base} ${path})
  file(SIZE ${path} size)
  file(READ ${path} bytes HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" bytes "${bytes}")
  string(APPEND text "    {\"${name}\", \"${bytes}\", ${size}},\n")
endforeach()
file(WRITE ${output} "${text}    {0},\n};\n")
