find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

add_executable(expertd_tests
  client/failures_test.cc
  client/round_trip_test.cc
  kernels/accuracy_test.cc
  kernels/formats_test.cc
  kernels/invariance_test.cc
  kernels/large_test.cc
  kernels/loaded_layer.cc
  kernels/property_test.cc
  kernels/reference_test.cc
  kernels/routing_test.cc
  kernels/simd_targets_test.cc
  proto/codec_test.cc
  server/batcher_test.cc
  server/buffer_pool_test.cc
  server/checkpoint_test.cc
  server/engine_test.cc
  tensor/dtype_test.cc
  tensor/safetensors_test.cc)
target_link_libraries(expertd_tests
  PRIVATE expertd_client expertd_devices expertd_reference expertd_server GTest::gmock_main hwy::hwy)
# Test bodies are slow to optimise and gain nothing from it.
target_compile_options(expertd_tests PRIVATE -O1)
gtest_discover_tests(expertd_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES PROPERTIES TIMEOUT 300)
