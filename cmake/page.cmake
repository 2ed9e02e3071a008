# The chat page's files, and its libraries: markdown-it, highlight.js, KaTeX and pdf.js. Those are
# Debian 12's, from the system if it has the same, or else fetched and checked. Other releases differ
# in what the page relies on.
#
# Included, this sets page_sources to C files that define the tables page_files and page_libraries.
# As a script, with -Dpage_folder=FOLDER, it only gathers the libraries there.

set(INGLE_JAVASCRIPT /usr/share/javascript CACHE PATH "Where the system keeps the page's libraries")
include(${CMAKE_CURRENT_LIST_DIR}/debian.cmake)
set(page_unpacked ${INGLE_DOWNLOADS}/page-packages)

function(page_fetch path digest)
  debian_download(${path} ${digest})
  file(MAKE_DIRECTORY ${page_unpacked})
  foreach(layer ${archive} data.tar.xz)
    execute_process(COMMAND ${CMAKE_COMMAND} -E tar xf ${layer} WORKING_DIRECTORY ${page_unpacked}
                    RESULT_VARIABLE failed)
    if(failed)
      message(FATAL_ERROR "Cannot unpack ${archive}")
    endif()
  endforeach()
endfunction()

# Writes NAME.js, a module that exports the GLOBAL which SCRIPT defines, and sets `home` to the
# folder that SCRIPT was found in. Its digest has that START. Pairs of a package's path and digest
# follow, for want of it.
function(page_library name global package script start)
  set(home ${INGLE_JAVASCRIPT})
  set(found none)
  if(EXISTS ${home}/${script} AND EXISTS ${home}/../doc/${package}/copyright)
    file(SHA256 ${home}/${script} found)
  endif()
  if(NOT found MATCHES "^${start}")
    set(home ${page_unpacked}/usr/share/javascript)
    set(packages ${ARGN})
    while(packages)
      list(POP_FRONT packages path digest)
      page_fetch(${path} ${digest})
    endwhile()
  endif()
  file(READ ${home}/${script} text)
  file(WRITE ${page_folder}/${name}.js
       "export default (function () {\n${text}\n;return ${global};\n}).call(globalThis);\n")
  file(READ ${home}/../doc/${package}/copyright text)
  file(APPEND ${page_folder}/licences.txt "==== ${name} ====\n\n${text}\n")
  set(home ${home} PARENT_SCOPE)
endfunction()

function(page_gather)
  file(WRITE ${page_folder}/licences.txt "")
  page_library(markdown-it markdownit libjs-markdown-it markdown-it/markdown-it.js 2fa9f041fad4
               r/ruby-rails-assets-markdown-it/libjs-markdown-it_8.4.2-6_all.deb
               2ec92afd95f3bc33b6a29dc08ef4ffdf1de187ce7833365cb446a9a5e3229cb3)
  page_library(highlight hljs libjs-highlight.js highlight.js/highlight.min.js 0c769f96917b
               h/highlight.js/libjs-highlight.js_9.18.5+dfsg1-2_all.deb
               b2bdd7826bd4633f6e35537b7aec7c635fc2316e7efd30a2fbf398ab664943a7)
  page_library(katex katex libjs-katex katex/katex.min.js 2b60a7900041
               n/node-katex/libjs-katex_0.16.4+~cs6.1.0-1_all.deb
               f7da754ceb72d67b4e3ebb99677f747ff0508bf82cea5344b6016d316114bbf7
               n/node-katex/fonts-katex_0.16.4+~cs6.1.0-1_all.deb
               13870f9162a2441eaad26eb8e1b5a4fcf0b90a42f9ad37f1deb4691ddfb0f016)
  configure_file(${home}/katex/katex.min.css ${page_folder}/katex.css COPYONLY)
  file(GLOB fonts ${home}/katex/fonts/*.woff2)
  foreach(font ${fonts})
    get_filename_component(name ${font} NAME)
    configure_file(${font} ${page_folder}/fonts/${name} COPYONLY)
  endforeach()
  page_library(pdf pdfjsLib libjs-pdf pdf/build/pdf.js 9ee283b02fb0
               p/pdf.js/libjs-pdf_2.14.305+dfsg-2_all.deb
               aae409fc5eb354ad1f1c1ddfea85b950c4eeba018d47e7a1f1d8e8cb05c67e71)
  configure_file(${home}/pdf/build/pdf.worker.js ${page_folder}/pdf.worker.js COPYONLY)
  file(READ ${CMAKE_CURRENT_LIST_DIR}/../LICENSE text) # Debian's notices only point to it
  file(APPEND ${page_folder}/licences.txt "==== Apache-2.0 ====\n\n${text}")
endfunction()

if(CMAKE_SCRIPT_MODE_FILE)
  page_gather()
  return()
endif()

# The assembler takes in these megabytes at once, where ingle_embed's strings would take seconds.
# Their digest makes the source change when they do, and tells a browser that its copy is good.
function(page_embed_libraries output)
  file(GLOB_RECURSE names RELATIVE ${page_folder} ${page_folder}/*)
  string(CONCAT text "#ifdef __APPLE__\n#define SECTION \"__TEXT,__const\"\n"
         "#define HIDE \".private_extern\"\n#else\n#define SECTION \".rodata\"\n"
         "#define HIDE \".hidden\"\n#endif\n")
  foreach(name ${names})
    string(MAKE_C_IDENTIFIER "page_library_${name}" symbol)
    file(SIZE ${page_folder}/${name} size)
    file(SHA256 ${page_folder}/${name} digest)
    string(SHA256 version "${version}${digest}")
    string(APPEND text "extern const char ${symbol}[] __asm__(\"${symbol}\");\n"
           "__asm__(\".pushsection \" SECTION \"\\n.globl ${symbol}\\n\" HIDE \" ${symbol}\\n${symbol}:\\n\"\n"
           "        \".incbin \\\"${page_folder}/${name}\\\"\\n.byte 0\\n.popsection\");\n")
    string(APPEND rows "    {\"${name}\", ${symbol}, ${size}},\n")
  endforeach()
  file(WRITE ${output}.new "#include \"base/embedded.h\"\n\n${text}\n"
       "const char page_libraries_tag[] = \"\\\"${version}\\\"\";\n"
       "const embedded_file page_libraries[] = {\n${rows}    {0},\n};\n")
  configure_file(${output}.new ${output} COPYONLY)
endfunction()

set(page_folder ${PROJECT_BINARY_DIR}/page-libraries)
set(page_sources ${PROJECT_BINARY_DIR}/page_files.c ${PROJECT_BINARY_DIR}/page_libraries.c)
page_gather()
page_embed_libraries(${PROJECT_BINARY_DIR}/page_libraries.c)
if(SKBUILD)
  install(FILES ${page_folder}/licences.txt DESTINATION ingle/_native RENAME page-licences.txt)
else()
  install(FILES ${page_folder}/licences.txt DESTINATION share/doc/ingle RENAME page-licences.txt)
endif()
file(GLOB page_files CONFIGURE_DEPENDS web/chat/[a-z]*.css web/chat/[a-z]*.html web/chat/[a-z]*.js
     web/chat/[a-z]*.svg)
ingle_embed(${PROJECT_BINARY_DIR}/page_files.c page_files ${PROJECT_SOURCE_DIR}/web/chat
            ${page_files})
