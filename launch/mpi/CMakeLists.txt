# MPI is a module that the program loads at run time, and only under mpirun or srun.

find_package(MPI QUIET COMPONENTS C)
if(NOT MPI_C_FOUND)
    message(STATUS "No MPI found: building without support for mpirun and srun")
    return()
endif()

add_library(sluice_mpi MODULE module.c)
target_link_libraries(sluice_mpi PRIVATE sluice_common MPI::MPI_C)
target_link_options(sluice_mpi PRIVATE LINKER:--exclude-libs,ALL LINKER:--as-needed)
add_dependencies(sluice sluice_mpi)
