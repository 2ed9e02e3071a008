# What `make install` puts down, and the .deb that holds the same. Everything but the systemd unit
# finds its neighbours by relative paths, so the prefix can be chosen when installing.

set(CMAKE_INSTALL_LIBDIR lib CACHE PATH "Where libraries go, below the prefix")
set(lib ${CMAKE_INSTALL_LIBDIR})
set(packaging ${PROJECT_SOURCE_DIR}/packaging)
set(made ${PROJECT_BINARY_DIR}/packaging)
file(RELATIVE_PATH lib_to_prefix /prefix/${lib} /prefix)
string(REGEX REPLACE "/$" "" lib_to_prefix ${lib_to_prefix})

# The static library is one object in which only ingle_* is global, so that none of its own names
# can clash with a user's. Apple's linker hides the rest unasked.
set(whole ${made}/ingle.o)
set(sealed ${PROJECT_BINARY_DIR}/libingle.a)
if(APPLE)
  set(take_all -Wl,-all_load $<TARGET_FILE:ingle_static>)
else()
  set(take_all -Wl,--whole-archive $<TARGET_FILE:ingle_static> -Wl,--no-whole-archive)
  set(hide COMMAND ${CMAKE_OBJCOPY} --localize-hidden --strip-debug ${whole})
endif()
add_custom_command(OUTPUT ${sealed}
                   COMMAND ${CMAKE_C_COMPILER} -r -nostdlib ${take_all} -o ${whole}
                   ${hide}
                   COMMAND ${CMAKE_COMMAND} -E remove ${sealed}
                   COMMAND ${CMAKE_AR} rcs ${sealed} ${whole}
                   DEPENDS ingle_static COMMENT "Sealing libingle.a" VERBATIM)
add_custom_target(ingle_sealed ALL DEPENDS ${sealed})

set(shared_name ${CMAKE_SHARED_LIBRARY_PREFIX}ingle${CMAKE_SHARED_LIBRARY_SUFFIX})
configure_file(${packaging}/ingle.pc.in ${made}/ingle.pc @ONLY)
configure_file(${packaging}/ingleConfig.cmake.in ${made}/ingleConfig.cmake @ONLY)
include(CMakePackageConfigHelpers)
write_basic_package_version_file(${made}/ingleConfigVersion.cmake COMPATIBILITY SameMajorVersion)
add_custom_command(OUTPUT ${made}/ingle.1
                   COMMAND ${PROJECT_SOURCE_DIR}/scripts/man-page $<TARGET_FILE:ingle> ${made}/ingle.1
                   DEPENDS ingle ${PROJECT_SOURCE_DIR}/scripts/man-page ${packaging}/ingle.1.tail
                   COMMENT "Writing the man page" VERBATIM)
add_custom_target(ingle_man_page ALL DEPENDS ${made}/ingle.1)

install(TARGETS ingle ingle_shared RUNTIME DESTINATION bin LIBRARY DESTINATION ${lib})
install(FILES ${sealed} DESTINATION ${lib})
install(FILES include/ingle.h DESTINATION include)
install(FILES ${made}/ingle.pc DESTINATION ${lib}/pkgconfig)
install(FILES ${made}/ingleConfig.cmake ${made}/ingleConfigVersion.cmake
        DESTINATION ${lib}/cmake/ingle)
install(FILES ${made}/ingle.1 DESTINATION share/man/man1)
install(FILES ${packaging}/completions/ingle.bash DESTINATION share/bash-completion/completions
        RENAME ingle)
install(FILES ${packaging}/completions/ingle.fish DESTINATION share/fish/vendor_completions.d)
install(FILES LICENSE DESTINATION share/doc/ingle RENAME copyright)
install(FILES README.md CHANGELOG.md DESTINATION share/doc/ingle)
install(DIRECTORY docs examples DESTINATION share/doc/ingle)
# Debian's zsh looks for its packages' completions in a folder of their own.
install(CODE "
  set(zsh site-functions)
  if(CMAKE_INSTALL_PREFIX STREQUAL /usr AND EXISTS /etc/debian_version)
    set(zsh vendor-completions)
  endif()
  file(INSTALL \"${packaging}/completions/_ingle\"
       DESTINATION \"\${CMAKE_INSTALL_PREFIX}/share/zsh/\${zsh}\")")
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  install(FILES ${packaging}/ingle.service DESTINATION lib/systemd/system)
endif()

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The ingle project")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "language-model inference engine and server")
set(CPACK_PACKAGE_DESCRIPTION "Runs Hugging Face and MLX checkpoints as they are, on a CPU or GPU:\n\
at a terminal, behind OpenAI's and Anthropic's APIs, or as a C library.")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS ca-certificates)
if(FFMPEG_FOUND)
  string(REGEX MATCH "^[0-9]+" avformat ${FFMPEG_libavformat_VERSION})
  set(CPACK_DEBIAN_PACKAGE_RECOMMENDS libavformat${avformat})
endif()
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA ${packaging}/triggers)
include(CPack)
