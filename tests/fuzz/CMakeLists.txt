# Other builds only list the sources, so that clang-tidy sees them.
function(add_fuzzer target library)
  add_executable(${target} EXCLUDE_FROM_ALL ${ARGN})
  target_link_libraries(${target} PRIVATE ${library})
  target_link_options(${target} PRIVATE -fsanitize=fuzzer)
endfunction()

add_fuzzer(expertd_checkpoint_fuzzer expertd_checkpoint
  checkpoint_examples.cc checkpoint_fuzzer.cc)
add_fuzzer(expertd_request_fuzzer expertd_rpc request_examples.cc request_fuzzer.cc)

# The project's own branches guide the fuzzers; those of inlined libraries would only slow them.
if(EXPERTD_SANITIZE MATCHES address)
  file(CONFIGURE OUTPUT guides.txt CONTENT "src:*\nfun:*expertd*\n")
  foreach(library call checkpoint model proto rpc tensor)
    target_compile_options(expertd_${library} PRIVATE
      -fsanitize-coverage=inline-8bit-counters,pc-table,trace-cmp
      -fsanitize-coverage-allowlist=${CMAKE_CURRENT_BINARY_DIR}/guides.txt)
  endforeach()
endif()
