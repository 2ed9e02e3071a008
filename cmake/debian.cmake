# Pinned files from Debian's pool.

set(INGLE_DOWNLOADS ${CMAKE_BINARY_DIR} CACHE PATH "Where downloaded packages are kept")
set(INGLE_MIRRORS http://deb.debian.org/debian http://archive.debian.org/debian
    http://snapshot.debian.org/archive/debian/20230701T000000Z # keeps what an update has replaced
    CACHE STRING "Debian mirrors, to be tried in turn")

# Sets `archive` to a copy that has that SHA-256.
function(debian_download path digest)
  get_filename_component(file ${path} NAME)
  set(archive ${INGLE_DOWNLOADS}/${file})
  foreach(mirror ${INGLE_MIRRORS} none)
    if(EXISTS ${archive})
      file(SHA256 ${archive} found)
      if(found STREQUAL digest)
        break()
      endif()
    endif()
    if(mirror STREQUAL none)
      message(FATAL_ERROR "Cannot download ${path} with the SHA-256 ${digest} from any of "
                          "${INGLE_MIRRORS}. Put that file in ${INGLE_DOWNLOADS}.")
    endif()
    message(STATUS "Downloading ${file}")
    file(DOWNLOAD ${mirror}/pool/main/${path} ${archive} INACTIVITY_TIMEOUT 60 STATUS ignored)
  endforeach()
  set(archive ${archive} PARENT_SCOPE)
endfunction()
