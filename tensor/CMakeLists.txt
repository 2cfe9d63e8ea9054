add_library(expertd_tensor dtype.cc safetensors.cc)
target_include_directories(expertd_tensor PUBLIC include)
target_link_libraries(expertd_tensor PUBLIC expertd_base PRIVATE nlohmann_json::nlohmann_json)
