# Installs other projects' libraries and their licence notices. This runs within `cmake --install`.

cmake_policy(VERSION 3.22)

# What even the smallest Ubuntu image has, for apt and coreutils. The host keeps these up to date.
set(host_libraries c m dl rt pthread resolv util "stdc\\+\\+" gcc_s crypto ssl gnutls nettle hogweed gmp idn2 z zstd)

# Sets package_of_<file> for each file that dpkg installed. A query is slow, so one serves all.
function(find_packages_of files)
    set(names "")
    foreach(file ${files})
        # Where /usr is merged, dpkg knows a file by only one of its two names.
        file(REAL_PATH "${file}" real)
        string(REGEX REPLACE "^/usr/" "/" unmerged "${real}")
        list(APPEND names "${real}" "${unmerged}")
        set("file_named_${real}" "${file}")
        set("file_named_${unmerged}" "${file}")
    endforeach()
    execute_process(COMMAND dpkg-query --search ${names} OUTPUT_VARIABLE lines ERROR_QUIET)
    string(REPLACE "\n" ";" lines "${lines}")
    foreach(line ${lines})
        if(line MATCHES "^([a-z0-9.+-]+)(:[a-z0-9]+)?: (.+)$")
            set("package_of_${file_named_${CMAKE_MATCH_3}}" ${CMAKE_MATCH_1} PARENT_SCOPE)
        endif()
    endforeach()
endfunction()

function(copy_license file name)
    set(folder "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/share/doc/sluice/licenses")
    file(MAKE_DIRECTORY "${folder}")
    file(COPY_FILE "${file}" "${folder}/${name}.txt")
endfunction()

# Copies as NAME.txt the notice of the package that `file` came from, or else the first of the other arguments.
function(copy_notice name file)
    set(notices ${ARGN})
    if(DEFINED "package_of_${file}" AND EXISTS "/usr/share/doc/${package_of_${file}}/copyright")
        set(notices "/usr/share/doc/${package_of_${file}}/copyright")
    endif()
    if(NOT notices)
        message(WARNING "No licence notice was found for ${file}. Add it before you pass this copy on.")
        return()
    endif()
    list(GET notices 0 notice)
    copy_license("${notice}" ${name})

    # Debian's notices refer to the common licences, and do not quote them.
    file(READ "${notice}" text)
    string(REGEX MATCHALL "/usr/share/common-licenses/[A-Za-z0-9.-]*[A-Za-z0-9]" references "${text}")
    foreach(reference ${references})
        cmake_path(GET reference FILENAME common)
        if(EXISTS ${reference})
            copy_license(${reference} common-${common})
        endif()
    endforeach()
endfunction()

function(install_notice name file)
    find_packages_of("${file}")
    copy_notice(${name} "${file}" ${ARGN})
endfunction()

# The source package and its version, from which a library under the LGPL can be built again.
function(record_source name library)
    set(source "${library}")
    if(DEFINED "package_of_${library}")
        execute_process(COMMAND dpkg-query --show [[--showformat=${source:Package} ${source:Version}\n]]
                                ${package_of_${library}} OUTPUT_VARIABLE versions COMMAND_ERROR_IS_FATAL ANY)
        string(REGEX MATCH "^[^\n]*" source "${versions}")
    endif()
    file(APPEND "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/share/doc/sluice/licenses/sources.txt" "${name}: ${source}\n")
endfunction()

# Copies to lib/sluice the libraries of `programs` that are not there yet. The modules' own libraries (cuBLAS, NCCL, MPI
# and UCX) are the host's.
function(install_libraries programs)
    find_program(patchelf patchelf REQUIRED)
    list(JOIN host_libraries "|" names)
    file(GET_RUNTIME_DEPENDENCIES EXECUTABLES ${programs} RESOLVED_DEPENDENCIES_VAR libraries
         PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(${names})\\.so")
    find_packages_of("${libraries}")

    set(folder "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/lib/sluice")
    file(MAKE_DIRECTORY "${folder}")
    foreach(library ${libraries})
        cmake_path(GET library FILENAME name)
        if(NOT EXISTS "${folder}/${name}")
            file(COPY_FILE "${library}" "${folder}/${name}")
            execute_process(COMMAND ${patchelf} --set-rpath "$ORIGIN" "${folder}/${name}" COMMAND_ERROR_IS_FATAL ANY)
            copy_notice(${name} "${library}")
            record_source(${name} "${library}")
        endif()
    endforeach()
endfunction()
