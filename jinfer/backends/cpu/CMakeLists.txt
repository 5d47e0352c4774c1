cmake_minimum_required(VERSION 3.20)
project(jinfer LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# scripts/sanitize sets these.
set(JINFER_OPTIMISATION -O3 CACHE STRING "The compiler's flag for optimisation")
set(JINFER_ONLY_LEVEL "" CACHE STRING "The one instruction set to build; empty is all")
# The compiler may not fuse a multiply and an add by itself: it could do so in one tile shape and not in another.
add_compile_options(${JINFER_OPTIMISATION} -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall -Wno-psabi)

add_library(kernels MODULE crash.cc ffi.cc levels.cc sample.cc threads.cc)
set_target_properties(kernels PROPERTIES SUFFIX ".so")
target_include_directories(kernels SYSTEM PRIVATE "${JAXLIB}/include")
target_link_libraries(kernels PRIVATE Threads::Threads)

set(TABLES "${CMAKE_CURRENT_BINARY_DIR}/gguf_tables.h")
add_custom_command(
  OUTPUT "${TABLES}" DEPENDS formats/write_tables.py
  COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_SOURCE_DIR}/formats/write_tables.py" "${TABLES}" VERBATIM)
add_custom_target(tables DEPENDS "${TABLES}")

# These are compiled once for each instruction set, and levels.cc picks one at run time.
function(add_level name)
  if(JINFER_ONLY_LEVEL STREQUAL name)
    set_source_files_properties(levels.cc PROPERTIES COMPILE_DEFINITIONS JINFER_ONLY_LEVEL=${name})
  elseif(JINFER_ONLY_LEVEL)
    return()
  endif()
  add_library(${name} OBJECT level.cc products.cc)
  add_dependencies(${name} tables)
  target_include_directories(${name} PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
  target_compile_definitions(${name} PRIVATE JINFER_LEVEL=${name} JINFER_SIMD="simd/${name}.h")
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(kernels PRIVATE ${name})
endfunction()

add_level(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_level(avx -mavx)
  add_level(avx2 -mavx2 -mfma -mf16c -mtune=haswell)
  add_level(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_level(neon -march=armv8.2-a+dotprod)
endif()

install(TARGETS kernels LIBRARY DESTINATION jinfer/backends/cpu)
