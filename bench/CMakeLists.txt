# The programs that compare.py runs beside ingle.
foreach(name probe depth)
  add_executable(${name} ${name}.c)
  target_link_libraries(${name} PRIVATE ingle_static)
endforeach()
