cmake_minimum_required(VERSION 4.4)
project(forward LANGUAGES CXX)

find_package(expertd 0.1 CONFIG REQUIRED)

add_executable(forward forward.cc)
target_link_libraries(forward PRIVATE expertd::client)
