# The program through which the Python tests in this folder see a draft model's logits.
add_executable(draft_driver draft_driver.c)
set_target_properties(draft_driver PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/libexec)
target_link_libraries(draft_driver PRIVATE sluice_tp_worker)
