cmake_minimum_required(VERSION 3.18)
project(tightfit LANGUAGES CXX)

option(TIGHTFIT_CHECK "Build tests/native/check.cpp in place of the Python module" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)

# Every fused multiply-add is written out. Left to the compiler, two tile sizes could round differently.
add_compile_options(-ffp-contract=off -fno-math-errno)

# These come first in the link, so any inline function that they share with a kernel is baseline code.
add_library(operations STATIC
  csrc/adapter.cpp
  csrc/attention.cpp
  csrc/attention_schedule.cpp
  csrc/block_encoding.cpp
  csrc/dispatch.cpp
  csrc/entries.cpp
  csrc/kv_encoding.cpp
  csrc/linalg.cpp
  csrc/matmul.cpp
  csrc/moe.cpp
  csrc/recurrence.cpp
  csrc/routing.cpp
  csrc/rowwise.cpp
  csrc/sampling.cpp
  csrc/slice.cpp
  csrc/streams.cpp
  csrc/thread_pool.cpp
  csrc/top_entries.cpp)
target_include_directories(operations PUBLIC csrc)
target_link_libraries(operations PUBLIC Threads::Threads)

# Compiles all the kernels once more, over the vector layer csrc/simd/${layer}.h. Further arguments are compiler flags.
function(add_instruction_set isa layer)
  add_library(${isa} OBJECT csrc/kernels/matrix_table.cpp csrc/kernels/table.cpp)
  target_compile_definitions(${isa} PRIVATE TF_ISA=${isa} TF_LAYER="${layer}.h" TF_ENCODERS=encoder_kernels_${layer})
  # The encoders work in floats, so the sets that only add dot products to a layer borrow them.
  if(isa STREQUAL layer)
    target_sources(${isa} PRIVATE csrc/kernels/encoder_table.cpp)
  endif()
  target_compile_options(${isa} PRIVATE ${ARGN})
  target_sources(operations PRIVATE $<TARGET_OBJECTS:${isa}>)
endfunction()

add_instruction_set(portable portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx2 avx2 ${avx2} -mtune=skylake)
  add_instruction_set(avxvnni avx2 ${avx2} -mavxvnni -mtune=skylake)
  add_instruction_set(avx512 avx512 ${avx512})
  add_instruction_set(avx512vnni avx512 ${avx512} -mavx512vnni)
  add_instruction_set(avx512bf16 avx512 ${avx512} -mavx512vnni -mavx512bf16)
  # It borrows most of its matrix kernels.
  set_property(TARGET avx512bf16 PROPERTY SOURCES csrc/kernels/matrix_table_bf16.cpp csrc/kernels/table.cpp)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon neon -march=armv8.2-a+dotprod)
  add_instruction_set(i8mm neon -march=armv8.2-a+dotprod+i8mm)
endif()

if(TIGHTFIT_CHECK)
  add_executable(check tests/native/check.cpp tests/native/compare_with_portable.cpp)
  target_link_libraries(check PRIVATE operations)
else()
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NOMINSIZE
    csrc/bindings/attention.cpp
    csrc/bindings/block_encoding.cpp
    csrc/bindings/entries.cpp
    csrc/bindings/moe.cpp
    csrc/bindings/recurrence.cpp
    csrc/bindings/rowwise.cpp
    csrc/bindings/weights.cpp
    csrc/module.cpp)
  target_link_libraries(_native PRIVATE operations)
  install(TARGETS _native LIBRARY DESTINATION tightfit/ops)
endif()
