add_library(expertd_cuda
  layer.cc
  params.cc
  workspace.cc
  backend/cuda_backend.cc
  backend/find_gpu.cc
  backend/transfer.cc
  formats/bf16.cu
  formats/bf16_squeeze.cu
  formats/f16.cu
  formats/fp8.cu
  formats/mxfp4.cu
  routing/pack_router.cu
  routing/plan.cu
  routing/router.cu
  rows/finalize.cu
  rows/ingest.cu
  rows/prepare.cu
  weights/layer_weights.cc
  weights/loader.cc)
target_link_libraries(expertd_cuda
  PUBLIC expertd_backend CUDA::cudart_static
  PRIVATE ${CMAKE_DL_LIBS})
target_compile_definitions(expertd_cuda PUBLIC EXPERTD_WITH_CUDA)
