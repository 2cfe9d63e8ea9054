find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

function(add_tests target)
  add_executable(${target} ${ARGN})
  target_link_libraries(${target} PRIVATE GTest::gmock_main)
  # Test bodies are slow to optimise and gain nothing from it.
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
  gtest_discover_tests(${target} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES PROPERTIES TIMEOUT 300)
endfunction()

# Weights, from the files to the kernels.
add_tests(expertd_layer_tests
  kernels/accuracy_test.cc
  kernels/f16_range_test.cc
  kernels/formats_test.cc
  kernels/invariance_test.cc
  kernels/large_test.cc
  kernels/loaded_layer.cc
  kernels/property_test.cc
  kernels/reference_test.cc
  kernels/routing_test.cc
  kernels/simd_targets_test.cc
  model/checkpoint_test.cc
  tensor/dtype_test.cc
  tensor/safetensors_test.cc)
target_link_libraries(expertd_layer_tests
  PRIVATE expertd_checkpoint expertd_devices expertd_reference hwy::hwy)
if(EXPERTD_CUDA)
  target_sources(expertd_layer_tests
    PRIVATE kernels/enqueue_test.cc kernels/squeezed_codes_test.cc kernels/squeezed_layer_test.cc
            kernels/unsqueeze.cu)
endif()

# Without gRPC, whose own locks ThreadSanitizer cannot follow.
add_tests(expertd_engine_tests
  server/batcher_test.cc
  server/buffer_pool_test.cc
  server/engine_test.cc
  server/load_shedder_test.cc
  server/policy_test.cc
  server/simulation.cc
  server/simulation_test.cc)
target_link_libraries(expertd_engine_tests PRIVATE expertd_engine)

add_tests(expertd_service_tests
  client/call_limit_test.cc
  client/failures_test.cc
  client/round_trip_test.cc
  client/several_servers_test.cc
  client/shared_memory_test.cc
  net/event_loop_test.cc
  proto/codec_test.cc
  server/ports_test.cc)
target_link_libraries(expertd_service_tests
  PRIVATE expertd_client expertd_devices expertd_reference expertd_server)
# Again with threads that poll, as they do beside a GPU.
add_test(NAME ServiceWhilePolling COMMAND expertd_service_tests --gtest_filter=-*/cuda:Ports.*)
set_tests_properties(ServiceWhilePolling PROPERTIES ENVIRONMENT EXPERTD_POLL=1 TIMEOUT 300)

if(EXPERTD_CUDA)
  # In a folder of its own, where no other program finds it.
  add_library(expertd_mock_driver SHARED client/mock_driver.cc)
  target_link_libraries(expertd_mock_driver PRIVATE expertd_base PUBLIC CUDA::toolkit)
  set_target_properties(expertd_mock_driver PROPERTIES
    OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY mock_driver)
  add_tests(expertd_cuda_caller_tests client/cuda_caller_test.cc)
  target_link_libraries(expertd_cuda_caller_tests
    PRIVATE expertd_client expertd_devices expertd_mock_driver expertd_server)
  set_property(TARGET expertd_cuda_caller_tests
    APPEND PROPERTY INSTALL_RPATH ${CMAKE_CURRENT_BINARY_DIR}/mock_driver)
endif()

add_subdirectory(fuzz)
