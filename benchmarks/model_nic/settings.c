/* Settings, from the environment or from a call, and reading the counters. */
#include "model.h"

#include <ctype.h>
#include <stdio.h>

#define INITIAL_VALUE(type, name, initial) .name = initial,
struct settings settings = {SETTINGS(INITIAL_VALUE)};
struct counters counters;

static bool parse(const char *name, const char *text, double *value)
{
    static const char *const transports[] = {
        [ROCE] = "roce", [INFINIBAND] = "infiniband", [IWARP] = "iwarp"};
    if (!strcmp(name, "transport")) {
        for (*value = ROCE; *value <= IWARP; ++*value)
            if (!strcmp(text, transports[(int)*value]))
                return true;
        return false;
    }
    char *end;
    *value = strtod(text, &end);
    if (!strcmp(name, "devices") && *value > MAX_DEVICES)
        return false;
    if (!strcmp(name, "neighbour_gids") && *value > GID_TABLE_SIZE - 2)
        return false;
    return end != text && !*end && *value >= 0;
}

/* Returns 0, ENOENT for an unknown name, or EINVAL for a bad value. */
int model_set(const char *name, const char *text)
{
    double value;
    if (!parse(name, text, &value))
        return EINVAL;
    LOCKED;
    announce_change();
#define SET_IF_NAMED(type, field, initial) \
    if (!strcmp(name, #field))             \
        return settings.field = (type)value, 0;
    SETTINGS(SET_IF_NAMED)
    return ENOENT;
}

/* Writes `name=value` words. */
void model_counters(char *text, size_t room)
{
    LOCKED;
#define FORMAT(name) #name "=%lld "
#define VALUE(name) , (long long)counters.name
    snprintf(text, room, COUNTERS(FORMAT) COUNTERS(VALUE));
}

/* MODEL_NIC_MAX_SGE=4 sets max_sge. */
__attribute__((constructor)) static void read_environment(void)
{
    static const char prefix[] = "MODEL_NIC_";
    for (char **entry = environ; *entry; entry++) {
        const char *equals = strchr(*entry, '=');
        if (!equals || strncmp(*entry, prefix, strlen(prefix)))
            continue;
        char name[64] = "";
        const char *letter = *entry + strlen(prefix);
        for (size_t i = 0; letter < equals && i < sizeof name - 1; i++)
            name[i] = tolower(*letter++);
        int code = model_set(name, equals + 1);
        if (code) {
            fprintf(stderr, "model NIC: %s: %s\n", *entry,
                    code == ENOENT ? "there is no such setting" : "that value is not valid");
            _exit(2);
        }
    }
}
