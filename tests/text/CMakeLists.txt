# The programs through which the Python tests in this folder reach the C code.
foreach(name tokenizer_driver hub_driver)
    add_executable(${name} ${name}.c)
    set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/libexec)
endforeach()
target_link_libraries(tokenizer_driver PRIVATE sluice_text)
target_link_libraries(hub_driver PRIVATE sluice_hub)
