/* What the shells' scripts in packaging/completions ask: `ingle __complete WORD...`, with the words
 * after the program's name, of which the last is being typed. The answer is a line for each choice,
 * with any description after a tab, and then ":files" if a file's name will do too. */
#pragma once

/* Prints the choice if it begins with what is typed. `about` may be NULL. */
void completion_offer(const char *typed, const char *choice, const char *about);
/* For the words after a command's name, which is words[0]. There are at least two. */
void completion_of_command(int (*command)(int argc, char **argv), int count, char **words);
