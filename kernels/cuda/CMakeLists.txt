add_library(expertd_cuda
  cuda_backend.cc find_gpu.cc loader.cc memory.cc pipeline.cc transfer.cc
  finalize.cu pack.cu plan.cu router.cu rows.cu squeeze.cu
  products_bf16.cu products_f16.cu products_fp8.cu products_mxfp4.cu)
target_link_libraries(expertd_cuda PUBLIC expertd_backend CUDA::cudart_static PRIVATE ${CMAKE_DL_LIBS})
target_compile_definitions(expertd_cuda PUBLIC EXPERTD_WITH_CUDA)
