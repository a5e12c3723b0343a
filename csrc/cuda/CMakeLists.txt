# enable_language ends the whole build if nvcc is unfit, so first try it on what the kernels need.
set(probe ${CMAKE_CURRENT_BINARY_DIR}/probe.cu)
file(WRITE ${probe} "#include <hardware.h>\n#include <algorithm>\nint main() { return cudaFree(0); }\n")
if(CMAKE_CUDA_HOST_COMPILER)
  set(host -ccbin ${CMAKE_CUDA_HOST_COMPILER})
endif()
separate_arguments(user_flags NATIVE_COMMAND "$ENV{CUDAFLAGS} ${CMAKE_CUDA_FLAGS}")
execute_process(
  COMMAND ${CMAKE_CUDA_COMPILER} ${host} ${user_flags} -std=c++17
          -gencode=arch=compute_90a,code=sm_90a -I${PROJECT_SOURCE_DIR}/csrc
          -I${CMAKE_CURRENT_SOURCE_DIR}/device -c ${probe} -o ${probe}.o
  RESULT_VARIABLE failed
  OUTPUT_VARIABLE complaint
  ERROR_VARIABLE complaint)
if(failed)
  message(WARNING "The CUDA kernels are left out, and Triton will serve GPUs. They need nvcc 12.0 "
                  "or later and a C++ compiler that it accepts. ${CMAKE_CUDA_COMPILER} said:\n"
                  "${complaint}")
  return()
endif()

set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)

# One PTX serves all but Hopper, and is kept for cards that are newer than this nvcc.
set(cards sm_80,compute_80)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
  string(APPEND cards ,sm_100,sm_120)
endif()
set(architectures "-gencode=arch=compute_80,code=[${cards}]" -gencode=arch=compute_90a,code=sm_90a)

# A library of their own keeps the kernels clear of pybind11's flags.
add_library(cuda_kernels STATIC recurrence/forward.cu recurrence/backward.cu recurrence/prepare.cu
                                recurrence/direct.cu pooling.cu manhattan.cu)
target_include_directories(cuda_kernels PRIVATE device)
target_compile_options(cuda_kernels PRIVATE ${architectures} -Xfatbin=-compress-all)
set_target_properties(cuda_kernels PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)

pybind11_add_module(_cuda NO_EXTRAS module.cpp)
target_link_libraries(_cuda PRIVATE cuda_kernels)
set_target_properties(_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static)
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  # torch has a CUDA runtime too, perhaps of another version; neither may bind to the other.
  target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)
endif()
install(TARGETS _cuda DESTINATION fastrnn)
