find_package(OpenMP REQUIRED COMPONENTS C)

file(GLOB sources CONFIGURE_DEPENDS *.c)
list(FILTER sources EXCLUDE REGEX "/level_avx[0-9]+\\.c$")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    list(APPEND sources level_avx2.c level_avx512.c)
    set_source_files_properties(level_avx2.c PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
    set_source_files_properties(level_avx512.c PROPERTIES COMPILE_OPTIONS
                                "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mfma;-mprefer-vector-width=512")
endif()

add_library(sluice_kernels_cpu STATIC ${sources})
target_link_libraries(sluice_kernels_cpu PUBLIC sluice_common m PRIVATE OpenMP::OpenMP_C)
# A compiler that fused a multiply and an add in one tile shape and not in another would change a row's bits.
target_compile_options(sluice_kernels_cpu PRIVATE -O2 -ffp-contract=off)
