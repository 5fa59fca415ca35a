cmake_minimum_required(VERSION 3.26)
project(forerun LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

set(FORERUN_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")
option(FORERUN_WERROR "Treat warnings as errors")
option(FORERUN_EMULATE "For tests: run the AVX-VNNI and AMX kernels on any CPU with AVX2")
option(FORERUN_NATIVE_TEST "Build tests/native")
option(FORERUN_EXTENSION "Build the Python extension" ON)

if(MSVC)
  message(FATAL_ERROR "Forerun's kernels need GCC or Clang. On Windows, use MinGW-w64 with CMAKE_GENERATOR=Ninja.")
endif()

find_package(Threads REQUIRED)

add_library(options INTERFACE)
target_include_directories(options INTERFACE csrc)
# A multiply and an add fuse only where the source says so: equal bits depend on it.
target_compile_options(options INTERFACE -ffp-contract=off -fno-math-errno -Wall -Wextra)
if(FORERUN_WERROR)
  target_compile_options(options INTERFACE -Werror)
endif()
if(MINGW)
  # There GCC spills wide vectors to a stack that is aligned to only 16 bytes.
  target_compile_options(options INTERFACE $<$<CXX_COMPILER_ID:GNU>:-Wa,-muse-unaligned-vector-move>)
  target_link_options(options INTERFACE -static)
endif()
if(FORERUN_SANITIZE)
  target_compile_options(options INTERFACE -O1 -fsanitize=${FORERUN_SANITIZE} -fno-sanitize-recover=all)
  target_link_options(options INTERFACE -fsanitize=${FORERUN_SANITIZE})
endif()

add_library(core STATIC
  csrc/dispatch.cpp csrc/matrix.cpp csrc/os.cpp csrc/program.cpp csrc/sampler.cpp csrc/suffix_index.cpp
  csrc/kv_rows.cpp csrc/piecewise.cpp csrc/thread_pool.cpp
  csrc/ops/attention.cpp csrc/ops/experts.cpp csrc/ops/full_attention.cpp csrc/ops/project.cpp
  csrc/ops/recurrent.cpp csrc/ops/rowwise.cpp csrc/ops/sparse_attention.cpp)
target_link_libraries(core PUBLIC options Threads::Threads)

# Compiles sources into a namespace of their own, over a header of primitives. Only these objects get the flags.
function(add_objects isa primitives sources)
  add_library(kernels_${isa} OBJECT ${sources})
  target_compile_definitions(kernels_${isa} PRIVATE
    FORERUN_ISA=${isa} FORERUN_ISA_NAME="${isa}" FORERUN_ISA_HEADER="isa/${primitives}.h")
  target_compile_options(kernels_${isa} PRIVATE ${ARGN})
  target_link_libraries(kernels_${isa} PRIVATE options)
  target_sources(core PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
endfunction()

function(add_kernels isa primitives)
  add_objects(${isa} ${primitives} "csrc/kernels/format_table.cpp;csrc/kernels/table.cpp" ${ARGN})
endfunction()

function(add_tall_kernels isa primitives)
  add_objects(${isa} ${primitives} csrc/kernels/tall_table.cpp ${ARGN})
  target_compile_definitions(kernels_${isa} PRIVATE FORERUN_TILE_HEADER="kernels/${isa}_tile.h")
endfunction()

add_kernels(scalar scalar)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(core PRIVATE FORERUN_X86)
  set(avx2 -mavx2 -mfma -mf16c)
  # GCC 12 warns about the deliberately undefined vectors in its own AVX-512 header.
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni
    $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized> $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  add_kernels(avx2 avx2 ${avx2})
  add_kernels(avx512 avx512 ${avx512})
  if(FORERUN_EMULATE)
    target_compile_definitions(core PRIVATE FORERUN_EMULATE)
    add_kernels(avxvnni avxvnni ${avx2} -DFORERUN_EMULATE)
    add_tall_kernels(amx avxvnni ${avx2} -DFORERUN_EMULATE)
  else()
    add_kernels(avxvnni avxvnni ${avx2} -mavxvnni)
    add_tall_kernels(amx avx512 ${avx512})
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_compile_definitions(core PRIVATE FORERUN_ARM)
  # GCC's first scheduling pass hoists a tile's loads until its accumulators spill.
  set(unscheduled $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  add_kernels(armv8 neon -march=armv8-a ${unscheduled})
  add_kernels(neon neon -march=armv8.2-a+dotprod ${unscheduled})
  add_tall_kernels(i8mm neon -march=armv8.2-a+dotprod+i8mm ${unscheduled})
endif()

if(FORERUN_NATIVE_TEST)
  add_executable(compare_isas tests/native/compare_isas.cpp)
  target_link_libraries(compare_isas PRIVATE core)
endif()

if(FORERUN_EXTENSION)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  find_package(nanobind CONFIG REQUIRED)
  # For the stable ABI, all that depends on Python's version comes from the package nanobind-backend.
  if(SKBUILD_SABI_VERSION)
    set(backend BACKEND_MODULE nanobind_backend)
  endif()
  nanobind_add_module(_native NB_SUPPRESS_WARNINGS ${backend} csrc/bindings.cpp)
  target_link_libraries(_native PRIVATE core)
  install(TARGETS _native LIBRARY DESTINATION forerun)
endif()
