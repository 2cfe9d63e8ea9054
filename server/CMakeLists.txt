add_library(expertd_engine
  engine/batch_times.cc engine/batcher.cc engine/buffer_pool.cc engine/engine.cc
  engine/load_shedder.cc engine/policy.cc)
target_link_libraries(expertd_engine PUBLIC expertd_backend PRIVATE absl::str_format)

add_library(expertd_metrics
  metrics/expert_loads.cc metrics/exposer.cc metrics/metrics.cc metrics/slow_call_log.cc)
target_link_libraries(expertd_metrics
  PUBLIC expertd_engine expertd_net prometheus-cpp::core
  PRIVATE spdlog::spdlog)

add_library(expertd_call call/admission.cc call/unread_replies.cc call/validation.cc)
target_link_libraries(expertd_call PUBLIC expertd_engine)

add_library(expertd_rpc
  rpc/dispatcher.cc rpc/experts.cc rpc/experts_codec.cc rpc/health.cc rpc/inference.cc
  rpc/inference_codec.cc rpc/inference_models.cc
  rpc/local/caller_memory.cc rpc/local/local_port.cc rpc/local/local_session.cc
  rpc/ports.cc rpc/reflection.cc
  rpc/request_path.cc rpc/rpc_server.cc)
target_link_libraries(expertd_rpc
  PUBLIC expertd_call expertd_health_proto expertd_inference_proto expertd_metrics expertd_net
         expertd_proto expertd_reflection_proto
  PRIVATE spdlog::spdlog)

add_library(expertd_server server.cc)
target_link_libraries(expertd_server PUBLIC expertd_checkpoint expertd_rpc)

add_executable(expertd lifecycle.cc main.cc model_name.cc stderr_relay.cc)
target_link_libraries(expertd PRIVATE expertd_devices expertd_program expertd_server spdlog::spdlog)
