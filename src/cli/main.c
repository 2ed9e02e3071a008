#include "base/memory.h"
#include "cli/commands.h"
#include "cli/completion.h"
#include "cli/console.h"
#include "cli/spelling.h"

#include <string.h>

static const struct {
    const char *name;
    int (*run)(int argc, char **argv);
    const char *summary;
} commands[] = {
    {"run", command_run, "Answer a prompt, or chat"},
    {"serve", command_serve, "Serve models to many clients, and a chat page"},
    {"batch", command_batch, "Answer a file of requests"},
    {"transcribe", command_transcribe, "Write down what is said in a recording"},
    {"embed", command_embed, "Print the embeddings of texts, or rank them for a query"},
    {"pull", command_pull, "Download a model from Hugging Face, or update it"},
    {"link", command_link, "Give a model's folder a name, so that the server offers it"},
    {"list", command_list, "List the downloaded and linked models"},
    {"rm", command_rm, "Delete a downloaded model, or remove a link"},
    {"ps", command_ps, "List the models that a server has loaded"},
    {"keys", command_keys, "Manage the server's API keys, their limits and their usage"},
    {"inspect", command_inspect, "Show a model's family, sizes and the memory that it needs"},
    {"quantize", command_quantize, "Write a quantized copy of a model"},
    {"eval", command_eval, "Measure perplexity, and divergence from another model"},
    {"tokenize", command_tokenize, "Print the token ids of standard input"},
    {"bench", command_bench, "Measure prefill and decode speed"},
    {"doctor", command_doctor, "Test each device, and print a report for a bug"},
    {"completion", command_completion, "Print the script that completes for a shell"},
};

static void print_help(console_stream stream) {
    console_print(stream, "ingle runs Hugging Face and MLX language models.\n\n"
                          "Usage: ingle COMMAND [FLAGS]\n\nCommands:\n");
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        console_print(stream, "  %-12s%s\n", commands[i].name, commands[i].summary);
    console_print(stream, "\nExamples:\n"
                          "  ingle run\n"
                          "  ingle run Qwen/Qwen3-0.6B \"Why is the sky blue?\"\n"
                          "  git diff | ingle run \"Write a commit message for this.\"\n\n"
                          "`ingle COMMAND --help` lists a command's flags, and `ingle --version` "
                          "gives the version.\n");
}

static int run_command(int argc, char **argv) {
    spelling guess = {.typed = argv[0]};
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        if (strcmp(argv[0], commands[i].name) == 0)
            return commands[i].run(argc, argv);
        spelling_consider(&guess, commands[i].name);
    }
    if (argv[0][0] == '-')
        console_error("a command must come before %s, as in `ingle run %s`", argv[0], argv[0]);
    else if (guess.nearest)
        console_error("unknown command '%s'; did you mean '%s'?", argv[0], guess.nearest);
    else
        console_error("unknown command '%s'; to ask a model something, use `ingle run`", argv[0]);
    console_print(CONSOLE_ERR, "See `ingle --help`.\n");
    return EXIT_USAGE;
}

static int complete(int count, char **words) {
    bool wants_name = count == 1 || (count == 2 && strcmp(words[0], "help") == 0);
    for (size_t i = 0; count > 0 && i < COUNT_OF(commands); i++)
        if (wants_name)
            completion_offer(words[count - 1], commands[i].name, commands[i].summary);
        else if (strcmp(words[0], commands[i].name) == 0)
            completion_of_command(commands[i].run, count, words);
    if (count == 1 && words[0][0] == '-') {
        completion_offer(words[0], "--help", "List the commands");
        completion_offer(words[0], "--version", "Print the version");
    }
    return EXIT_SUCCESS;
}

static bool is_any(const char *word, const char *bare, const char *flag, const char *letter) {
    return strcmp(word, bare) == 0 || strcmp(word, flag) == 0 || strcmp(word, letter) == 0;
}

static int dispatch(int argc, char **argv) {
    if (argc < 2) {
        print_help(CONSOLE_ERR);
        return EXIT_USAGE;
    }
    if (strcmp(argv[1], "__complete") == 0)
        return complete(argc - 2, argv + 2);
    if (is_any(argv[1], "version", "--version", "-V")) {
        console_print(CONSOLE_OUT, "ingle %s\n", ingle_version());
        return EXIT_SUCCESS;
    }
    if (!is_any(argv[1], "help", "--help", "-h"))
        return run_command(argc - 1, argv + 1);
    if (argc > 2 && argv[2][0] != '-')
        return run_command(2, (char *[]){argv[2], "--help", NULL});
    print_help(CONSOLE_OUT);
    return EXIT_SUCCESS;
}

int main(int argc, char **argv) {
    if (ingle_child_main(argc, argv))
        return EXIT_SUCCESS;
    console_open();
    return console_close(dispatch(argc, argv));
}
