add_library(expertd_cuda
  cuda_backend.cc pipeline.cc
  experts_bf16.cu experts_f16.cu pack.cu plan.cu router.cu rows.cu)
target_link_libraries(expertd_cuda PUBLIC expertd_backend CUDA::cudart_static)
target_compile_definitions(expertd_cuda PUBLIC EXPERTD_WITH_CUDA)
