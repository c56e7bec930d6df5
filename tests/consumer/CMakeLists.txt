# A separate project that uses an installed sumexp. tests/python/test_install.py builds it.
cmake_minimum_required(VERSION 3.20)
project(consumer LANGUAGES CXX)

find_package(sumexp 0.1 REQUIRED)
add_executable(consumer main.cpp)
target_link_libraries(consumer PRIVATE sumexp::sumexp)
