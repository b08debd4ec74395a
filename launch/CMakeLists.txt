sluice_library(sluice_launch FOLDERS doctor
               USES sluice_tokenizer_proc sluice_scheduler_proc sluice_tp_worker sluice_comm sluice_hub
                    sluice_terminal sluice_proto PkgConfig::event PkgConfig::xxhash ${CMAKE_DL_LIBS})
get_target_property(sources sluice_launch SOURCES)
list(FILTER sources EXCLUDE REGEX "/main\\.c$")
set_target_properties(sluice_launch PROPERTIES SOURCES "${sources}")

add_executable(sluice main.c)
target_link_libraries(sluice PRIVATE sluice_launch sluice_bench)
configure_file(sluice-node ${PROJECT_BINARY_DIR}/bin/sluice-node COPYONLY)

add_subdirectory(mpi)
if(TARGET sluice_cuda)
    add_dependencies(sluice sluice_cuda)
endif()
