# The programs that compare.py runs beside ingle, and one that times token masks.
foreach(name probe depth masks)
  add_executable(${name} ${name}.c)
  target_link_libraries(${name} PRIVATE ingle_static)
endforeach()
