# The system libraries, each as the target PkgConfig::<name>.

find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)

macro(require_package name module)
    pkg_check_modules(${name} REQUIRED QUIET IMPORTED_TARGET GLOBAL ${module})
endmacro()

require_package(crypto libcrypto)
require_package(curl libcurl)
require_package(event libevent)
require_package(json json-c)
require_package(pcre2 libpcre2-8)
require_package(protobuf libprotobuf-c)
require_package(utf8proc libutf8proc)
require_package(xxhash libxxhash)
require_package(yaml yaml-0.1)
require_package(zmq libzmq)
if(SLUICE_TESTS)
    require_package(cmocka cmocka)
endif()
