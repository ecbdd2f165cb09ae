def length(prompt, response):
    return len(response)
