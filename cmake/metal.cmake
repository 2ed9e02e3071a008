# Embeds the Metal kernels, which the user's Mac compiles as one text, in this order.

set(base ${PROJECT_SOURCE_DIR}/src/backend)
set(texts ${base}/gpu/forms.h ${base}/gpu/kernels.h)
foreach(name common weights matmul rows lora experts cache attention attention_tile delta_net sample)
  list(APPEND texts ${base}/metal/kernels/${name}.metal)
endforeach()
ingle_embed(${CMAKE_BINARY_DIR}/metal_files.c metal_files ${base} ${texts})
list(APPEND library_sources ${CMAKE_BINARY_DIR}/metal_files.c)
