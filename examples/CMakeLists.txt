add_executable(attention attention.cpp)
target_link_libraries(attention PRIVATE sumexp::sumexp)
add_test(NAME attention_example COMMAND attention)
