# What is installed, in three components. The packages and the bundle are selections of them.
#
#   server     The programs, the modules and their documents. This is what a plain `cmake --install` gives.
#   libraries  Copies of the shared libraries that the program uses, for a host that lacks them.
#   tests      The C tests, and the libraries that they use.
#
# The layout under the prefix is the build folder's, and is fixed: the program finds lib/sluice from its own place.

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME server)
set(CMAKE_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE
                                                WORLD_READ WORLD_EXECUTE)

function(collect_targets result type folder)
    get_directory_property(names DIRECTORY ${folder} BUILDSYSTEM_TARGETS)
    set(found "")
    foreach(name ${names})
        get_target_property(its_type ${name} TYPE)
        if(its_type STREQUAL type)
            list(APPEND found ${name})
        endif()
    endforeach()
    get_directory_property(subfolders DIRECTORY ${folder} SUBDIRECTORIES)
    foreach(subfolder ${subfolders})
        collect_targets(below ${type} ${subfolder})
        list(APPEND found ${below})
    endforeach()
    set(${result} ${found} PARENT_SCOPE)
endfunction()

collect_targets(modules MODULE_LIBRARY ${PROJECT_SOURCE_DIR})
collect_targets(programs EXECUTABLE ${PROJECT_SOURCE_DIR})
set(test_programs ${programs})
list(REMOVE_ITEM test_programs sluice)

# The link path stays in the search, so that the CUDA toolkit is still found where the build found it.
set_target_properties(${programs} ${modules} PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH_USE_LINK_PATH ON
                                                        INSTALL_RPATH "$ORIGIN")
set_target_properties(${programs} PROPERTIES INSTALL_RPATH "$ORIGIN/../lib/sluice")

install(TARGETS sluice ${modules} RUNTIME DESTINATION bin LIBRARY DESTINATION lib/sluice)
install(PROGRAMS launch/sluice-node DESTINATION bin)
install(FILES deploy/systemd/sluice.service deploy/systemd/sluice-nvidia.service DESTINATION lib/systemd/system)
install(FILES README.md CONTRIBUTING.md DESTINATION share/doc/sluice)
install(DIRECTORY docs deploy DESTINATION share/doc/sluice PATTERN completion EXCLUDE)
install(FILES deploy/completion/sluice.bash DESTINATION share/bash-completion/completions RENAME sluice)
install(FILES deploy/completion/sluice.fish DESTINATION share/fish/vendor_completions.d)
# Debian's zsh looks only in the second under /usr, and others only in the first.
foreach(folder site-functions vendor-completions)
    install(FILES deploy/completion/sluice.zsh DESTINATION share/zsh/${folder} RENAME _sluice)
endforeach()

# The program writes its own man page.
install(CODE "set(program [[$<TARGET_FILE:sluice>]])")
install(CODE [[
    set(page "${CMAKE_INSTALL_PREFIX}/share/man/man1/sluice.1.gz")
    file(INSTALL DESTINATION "${CMAKE_INSTALL_PREFIX}/share/man/man1" TYPE DIRECTORY FILES "")
    execute_process(COMMAND "${program}" manual --format man COMMAND gzip -9n OUTPUT_FILE "$ENV{DESTDIR}${page}"
                    COMMAND_ERROR_IS_FATAL ANY)
    file(CHMOD "$ENV{DESTDIR}${page}" PERMISSIONS OWNER_READ OWNER_WRITE GROUP_READ WORLD_READ)
    list(APPEND CMAKE_INSTALL_MANIFEST_FILES "${page}")]])

install(SCRIPT cmake/ThirdParty.cmake ALL_COMPONENTS)

# Code that is compiled in. XGrammar's notices are copied from its source package, so a new version needs a new file.
get_directory_property(xgrammar_version DIRECTORY tp_worker/grammar DEFINITION xgrammar_version)
install(FILES cmake/xgrammar-${xgrammar_version}-notices.txt DESTINATION share/doc/sluice/licenses RENAME xgrammar.txt)
find_file(SLUICE_UTHASH_HEADER uthash.h REQUIRED)
install(CODE "install_notice(uthash [[${SLUICE_UTHASH_HEADER}]])")
if(TARGET sluice_cuda)
    get_directory_property(tools DIRECTORY kernels/cuda DEFINITION CUDAToolkit_BIN_DIR)
    # Where NVIDIA's installer and its wheels leave the licence.
    file(GLOB licenses ${tools}/../EULA.txt ${tools}/../dist-info/nvidia_cuda_runtime-*/licenses/*)
    install(CODE "install_notice(cuda-runtime [[${CUDA_cudart_static_LIBRARY}]] [[${licenses}]])")
endif()

install(CODE "install_libraries([[$<TARGET_FILE:sluice>]])" COMPONENT libraries EXCLUDE_FROM_ALL)

if(test_programs)
    install(TARGETS ${test_programs} RUNTIME DESTINATION libexec COMPONENT tests EXCLUDE_FROM_ALL)
    install(PROGRAMS cmake/gpu-tests DESTINATION libexec COMPONENT tests EXCLUDE_FROM_ALL)
    list(TRANSFORM test_programs REPLACE ".+" "$<TARGET_FILE:\\0>" OUTPUT_VARIABLE files)
    install(CODE "install_libraries([[${files}]])" COMPONENT tests EXCLUDE_FROM_ALL)
endif()
