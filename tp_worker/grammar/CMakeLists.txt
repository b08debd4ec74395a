enable_language(CXX)
include(${PROJECT_SOURCE_DIR}/cmake/XGrammar.cmake)
find_package(OpenMP REQUIRED COMPONENTS C)

sluice_library(sluice_grammar USES sluice_common)
target_sources(sluice_grammar PRIVATE xgrammar.cc)
set_target_properties(sluice_grammar PROPERTIES CXX_STANDARD 17 CXX_EXTENSIONS OFF)
set_source_files_properties(xgrammar.cc PROPERTIES COMPILE_OPTIONS "-Wall;-Wextra;$<$<BOOL:${SLUICE_WERROR}>:-Werror>")
# The programs are linked as C, so the C++ library is named.
target_link_libraries(sluice_grammar PRIVATE XGrammar::XGrammar stdc++ m OpenMP::OpenMP_C Threads::Threads)
