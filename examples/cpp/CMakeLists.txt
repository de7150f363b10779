cmake_minimum_required(VERSION 3.16)
project(digits CXX)

find_package(hvd 1.0 REQUIRED)

add_executable(digits digits.cc)
target_compile_features(digits PRIVATE cxx_std_17)
target_link_libraries(digits PRIVATE hvd::hvd)
