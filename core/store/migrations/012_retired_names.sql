-- A recipe's kernels can no longer be unsloth, under which a run trained with none.
UPDATE runs SET body = json_set(body, '$.recipe.kernels', 'none')
WHERE json_valid(body) AND lower(trim(json_extract(body, '$.recipe.kernels'))) = 'unsloth';
UPDATE automation SET body = json_set(body, '$.recipe.kernels', 'none')
WHERE json_valid(body) AND lower(trim(json_extract(body, '$.recipe.kernels'))) = 'unsloth';
UPDATE cycles SET body = json_set(body, '$.recipe.kernels', 'none')
WHERE json_valid(body) AND lower(trim(json_extract(body, '$.recipe.kernels'))) = 'unsloth';

-- Any edit of the hosted fallback stored the default model with it, and Groq has shut that one down.
UPDATE backends SET body = json_set(body, '$.model', '')
WHERE name = 'groq' AND json_valid(body) AND json_extract(body, '$.model') = 'llama-3.1-8b-instant';
