pybind11_add_module(_cpu NO_EXTRAS module.cpp plan.cpp runtime.cpp)
set(warnings -Wall -Wextra)
target_compile_options(_cpu PRIVATE ${warnings})

find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(_cpu PRIVATE OpenMP::OpenMP_CXX)
else()
  message(WARNING "OpenMP was not found: the CPU kernels will use one thread")
endif()

# kernels.cpp is compiled once for each instruction set; module.cpp chooses at run time.
function(add_instruction_set name vector_bytes)
  add_library(kernels_${name} OBJECT kernels.cpp)
  target_compile_definitions(kernels_${name} PRIVATE
    FASTRNN_KERNELS=${name}_kernels FASTRNN_VECTOR_BYTES=${vector_bytes})
  target_compile_options(kernels_${name} PRIVATE
    ${warnings} -Wno-psabi -O2 -ffp-contract=fast -fno-math-errno ${ARGN})
  target_link_libraries(_cpu PRIVATE kernels_${name})
endfunction()

add_instruction_set(baseline 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 32 -mavx2 -mfma -mf16c)
  # Lets a machine without AVX-512 test that path's tiles and vector width.
  option(FASTRNN_EMULATE_AVX512 "Build the AVX-512 kernels from AVX2 instructions" OFF)
  if(FASTRNN_EMULATE_AVX512)
    # With sanitizers, -O2 takes five times as long to compile. The last flag fuses multiply-adds.
    add_instruction_set(avx512 64 -mavx2 -mfma -O1 -fexpensive-optimizations)
    target_compile_definitions(_cpu PRIVATE FASTRNN_EMULATE_AVX512)
  else()
    add_instruction_set(avx512 64 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma)
  endif()
endif()

install(TARGETS _cpu DESTINATION fastrnn)
