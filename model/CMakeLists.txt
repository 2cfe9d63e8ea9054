add_library(expertd_model formats.cc layer_spec.cc layer_tensors.cc weight_source.cc)
target_link_libraries(expertd_model PUBLIC expertd_tensor OpenMP::OpenMP_CXX)

add_library(expertd_checkpoint
  caller_matrices.cc
  demo.cc
  digest.cc
  fingerprint.cc
  stripped.cc
  checkpoint/adapter.cc
  checkpoint/block_tensors.cc
  checkpoint/checkpoint.cc
  checkpoint/config.cc
  checkpoint/families.cc
  checkpoint/families/table.cc
  checkpoint/formats/integers.cc
  checkpoint/formats/scales.cc
  checkpoint/formats/stored_format.cc
  checkpoint/locator.cc
  checkpoint/moe_layers.cc
  checkpoint/options.cc
  checkpoint/quantization.cc
  checkpoint/stored_matrix.cc
  checkpoint/tensor_names.cc
  checkpoint/tensor_store.cc)
target_link_libraries(expertd_checkpoint
  PUBLIC expertd_model nlohmann_json::nlohmann_json
  PRIVATE PkgConfig::xxhash absl::str_format)

# These also go into the Python module.
set_target_properties(expertd_model expertd_checkpoint PROPERTIES POSITION_INDEPENDENT_CODE ON)
