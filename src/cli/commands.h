/* The subcommands. Each has a file of its own and a row in main.c. It gets its own name in argv[0]
 * and returns the exit code. */
#pragma once

int command_batch(int argc, char **argv);
int command_bench(int argc, char **argv);
int command_completion(int argc, char **argv);
int command_doctor(int argc, char **argv);
int command_embed(int argc, char **argv);
int command_eval(int argc, char **argv);
int command_inspect(int argc, char **argv);
int command_keys(int argc, char **argv);
int command_link(int argc, char **argv);
int command_list(int argc, char **argv);
int command_ps(int argc, char **argv);
int command_pull(int argc, char **argv);
int command_quantize(int argc, char **argv);
int command_rm(int argc, char **argv);
int command_run(int argc, char **argv);
int command_serve(int argc, char **argv);
int command_tokenize(int argc, char **argv);
int command_transcribe(int argc, char **argv);
